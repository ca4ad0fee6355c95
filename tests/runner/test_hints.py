import re
from dataclasses import replace

import pytest

from testlanes.config.keys import KEYS
from testlanes.execute.work import Findings
from testlanes.model.plan import Job, Plan, SuiteOptions
from testlanes.model.results import Attempt, CaseResult, FileResult, Outcome, Status
from testlanes.model.settings import Settings
from testlanes.runner import hints


@pytest.fixture(autouse=True)
def four_cpus(monkeypatch):
    monkeypatch.setattr(hints.system, "usable_cpus", lambda: 4)
    for name in hints._THREAD_LIMITS:
        monkeypatch.delenv(name, raising=False)


def hints_of(files, settings, findings=None, suite=None, launcher="fork", is_quiet=False):
    """Each file is its seconds before the first test, and the seconds of each test."""
    pairs = []
    for number, (startup, tests) in enumerate(files):
        path, seconds = f"test_{number}.py", startup + sum(tests)
        attempt = Attempt(
            started=0,
            duration=seconds,
            startup=startup,
            exit_code=0,
            signal=None,
            devices=(),
            log="",
            launcher=launcher,
        )
        cases = tuple(CaseResult(nodeid="t", outcome=Outcome.PASSED, duration=it) for it in tests)
        job = Job(
            id=number, path=path, target=path, settings=settings, suite=suite or SuiteOptions()
        )
        file = FileResult(
            path=path,
            lane=None,
            status=Status.PASSED,
            duration=seconds,
            attempts=(attempt,),
            tests=cases,
        )
        pairs.append((job, file))
    slots, times = settings.jobs or 1, [file.duration for _, file in pairs]
    timing = hints.Timing(pairs, findings or Findings(), slots, max(sum(times) / slots, *times))
    plan = Plan(root=".", settings=settings, jobs=(), found=0, lanes=())
    return list(hints.closing_hints(plan, timing, is_quiet))


def slow_import(scale):
    return [(scale, [0.1])] * 20, Findings(import_seconds=[{"engine": scale}] * 20)


CASES = {
    "--preload engine": (slow_import, 2),
    "--isolate slot": (lambda scale: ([(scale, [0.1])] * 20, None), 2),
    "--split": (lambda scale: ([(0.1, [scale] * 16)], None), 2),
    "-j 4": (lambda scale: ([(0, [scale])] * 8, None), None),
}


@pytest.mark.parametrize("option", CASES)
def test_a_hint_saves_ten_seconds_and_is_gone_once_it_is_followed(option):
    make, jobs = CASES[option]
    settings = Settings(jobs=jobs)

    def naming_it(scale, settings, **more):
        files, findings = make(scale)
        return [it for it in hints_of(files, settings, findings, **more) if f"{option} would" in it]

    (hint,) = naming_it(3, settings)
    assert float(re.search(r"save (?:about|up to) ([\d.]+)s", hint)[1]) >= 10
    assert not naming_it(0.5, settings)
    assert not naming_it(3, settings, is_quiet=True)
    flag, _, value = option.partition(" ")
    key = "jobs" if flag == "-j" else flag[2:]
    followed = replace(settings, **{key: KEYS[key].read(value or True, ".", from_text=True)})
    assert not naming_it(3, followed)


def test_no_hint_is_given_for_less_than_a_fifth_of_the_run():
    findings = Findings(import_seconds=[{"engine": 3}] * 20)
    assert not hints_of([(3, [30])] * 20, Settings(jobs=2), findings)


def test_a_preload_is_credited_only_with_its_own_time_and_auto_is_never_promised():
    files = [(3, [0.1])] * 20
    scattered = Findings(import_seconds=[{f"part{n}": 2.9, "engine": 0.1} for n in range(20)])
    assert "--preload" not in "".join(hints_of(files, Settings(jobs=2), scattered))
    (hint, _) = hints_of(files, Settings(jobs=2, preload=("numpy",)), slow_import(3)[1])
    assert "--preload numpy,engine would" in hint and "auto" not in hint


def test_no_part_of_the_standard_library_is_recommended_as_a_preload():
    findings = Findings(import_seconds=[{"engine": 3, "json": 0.1, "xml.dom": 0.1}] * 20)
    (hint, _) = hints_of([(3.2, [0.1])] * 20, Settings(jobs=2), findings)
    assert "--preload engine would" in hint


@pytest.mark.parametrize(
    "obstacle",
    [
        {"launcher": "spawn"},
        {"suite": SuiteOptions(coverage=True)},
        {"suite": SuiteOptions(variables_set=(("ENGINE_MODE", "sim"),))},
    ],
)
def test_a_preload_that_could_not_be_forked_is_not_recommended(obstacle):
    files, findings = slow_import(3)
    assert "--preload" not in "".join(hints_of(files, Settings(jobs=2), findings, **obstacle))


def test_no_hint_promises_a_run_shorter_than_its_longest_file():
    files = [(3, [0.1])] * 20 + [(3, [60])]
    findings = Findings(import_seconds=[{"engine": 3}] * 21)
    assert not [it for it in hints_of(files, Settings(jobs=2), findings) if "--split" not in it]


@pytest.mark.e2e
def test_following_the_hint_for_a_keyword_spares_the_other_files(suite):
    slow = "import time; time.sleep(1.1)\ndef test_other(): pass"
    suite.write({"test_a.py": slow, "test_b.py": slow, "test_c.py": "def test_camera(): pass"})
    option = re.search(r"(--include-files \S+) would save", suite.run("-k", "camera").out)[1]
    assert suite.run("-k", "camera", *option.split()).statuses == {"test_c.py": "passed"}
