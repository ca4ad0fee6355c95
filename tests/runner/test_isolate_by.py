"""`isolate-by`, and overrides by `marker`."""

import json

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e

TESTS = """
    import os, time, pytest, events
    events.note("imports", "a")
    seen = set()

    @pytest.fixture(params={devices})
    def device(request):
        seen.add(request.param)
        assert len(seen) == 1
        events.note("ran", request.node.name)
        return request.param

    def test_plain(): events.note("ran", "test_plain")
    def test_one(device): {one}
    @pytest.mark.parametrize("n", range(3))
    def test_two(device, n): {two}
"""


def write(suite, devices=("cpu", "cuda:0"), one="pass", two="pass"):
    suite.configure("isolate-by = ['device']")
    return suite.write({"test_a.py": TESTS.format(devices=devices, one=one, two=two)})


@pytest.mark.parametrize("options", [[], ["--isolate=slot"], ["--start=spawn"], ["test_a.py"]])
def test_it_costs_one_process_for_each_value(suite, options):
    run = write(suite, ("cpu", "cuda:0", "cuda:1")).run(*options)
    assert list(run.outcomes.values()) == ["passed"] * 13
    assert len(set(suite.lines("ran"))) == len(suite.lines("ran")) == 13
    assert len(suite.lines("imports")) == 3


@pytest.mark.parametrize("fault", ["os.abort()", "1 / 0"])
def test_resumes_and_retries_keep_the_values_apart(suite, fault):
    run = write(suite, one=f"device == 'cpu' and events.first_time('once') and {fault}").run(
        "--retries=1"
    )
    assert run.code == 0 and sorted(run.outcomes.values()) == ["flaky"] + ["passed"] * 8


def test_a_split_keeps_the_values_apart(suite):
    run = write(suite, two="time.sleep(0.5)").run("--split", "-j3")
    reasons = [attempt["reason"] for attempt in run.files["test_a.py"]["attempts"]]
    assert run.code == 0 and "split" in reasons and len(suite.lines("ran")) == 9


def test_shards_that_divide_the_file_keep_the_values_apart(suite):
    write(suite).run("--json=times.json")
    (suite.root / "ran").unlink()
    for shard in (1, 2):
        options = f"--shard={shard}/2", "--durations-from=times.json", f"--json=out/{shard}.json"
        assert suite.run("--split", *options).tests
    assert suite.run("report", "out").code == 0 and len(suite.lines("ran")) == 9


def test_a_mask_costs_no_process_for_what_it_deselects(suite):
    run = write(suite, ("cpu", "cuda:1", "cuda:2")).run("--device-mask=00X")
    assert (run.code, len(run.outcomes), len(suite.lines("imports"))) == (0, 8, 2)


def test_a_name_that_no_test_has_is_named(suite):
    run = suite.configure("isolate-by = ['devise']").write({"test_a.py": PASSING}).run()
    assert "isolate-by names 'devise', but no test" in run.out


def test_a_file_that_is_judged_by_its_exit_code_cannot_lose_a_value(suite):
    write(suite).configure("isolate-by = ['device']\ntrust-exit-code = true")
    run = suite.write({"conftest.py": "def pytest_runtestloop(): return True"}).run()
    assert run.code == 1 and "leave isolate-by" in run.out


SHOWS = "import os, pytest, events\n{}\ndef test_it(): events.note('applied', [__name__, os.getenv('X')])"


def applied(suite):
    return sorted(name for name, value in map(eval, suite.lines("applied")) if value)


def test_an_override_applies_however_a_test_has_got_the_marker(suite):
    suite.configure("[[override]]\nmarker = 'slow'\nenv = { X = '1' }")
    hook = "def pytest_itemcollected(item):\n if 'by_hook' in item.nodeid: item.add_marker('slow')"
    suite.write(
        {
            "helpers.py": "import pytest\nslow = pytest.mark.slow",
            "test_decorator.py": SHOWS.format("@pytest.mark.slow"),
            "test_module.py": SHOWS.format("pytestmark = [\n pytest.mark.slow,\n]"),
            "test_other_test.py": SHOWS.format("@pytest.mark.slow\ndef test_other(): pass"),
            "test_imported.py": SHOWS.format("import helpers\n@helpers.slow"),
            "test_unused_import.py": SHOWS.format("import helpers"),
            "test_comment.py": SHOWS.format("# pytest.mark.slow"),
            "sub/conftest.py": hook,
            "sub/test_by_hook.py": SHOWS.format(""),
            "sub/test_beside.py": SHOWS.format(""),
        }
    )
    run = suite.run("-j2", "-k", "test_it")
    expected = ["by_hook", "decorator", "imported", "module", "other_test"]
    assert applied(suite) == [f"test_{name}" for name in expected]
    assert "collected 4 files first" in run.out


def test_files_narrow_an_override_by_marker(suite):
    suite.configure("[[override]]\nmarker = 'slow'\nfiles = ['test_[ab].py']\nenv = { X = '1' }")
    marked = SHOWS.format("@pytest.mark.slow")
    suite.write({"test_a.py": marked, "test_b.py": SHOWS.format(""), "test_c.py": marked}).run()
    assert applied(suite) == ["test_a"]


def test_check_collects_with_the_override(suite):
    suite.configure("[[override]]\nmarker = 'slow'\nenv = { X = '1' }")
    suite.write({"test_a.py": SHOWS.format("os.environ['X']\n@pytest.mark.slow")})
    assert json.loads(suite.run("check", "--collect", "--format=json").out)["ok"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("marker = 'slow and gpu'", "the name of one marker"),
        ("", "by `files` or `marker`"),
        ("marker = 'slwo'", "Did you mean 'slow'?"),
    ],
)
def test_a_wrong_marker_is_named(suite, keys, message):
    suite.configure(f"[[override]]\n{keys}\ntimeout = 5").write({"test_a.py": PASSING})
    assert message in suite.run().text
