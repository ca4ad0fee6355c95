"""The watchdog's deadlines, with a made-up process and clock."""

import types

import pytest

from journals import journal_of
from testlanes.child.protocol import Step
from testlanes.execute.watch import watchdog
from testlanes.execute.watch.inspection import Hang
from testlanes.model.control import Control, StopLevel
from testlanes.model.settings import Settings

SETTINGS = Settings(grace=5, exit_timeout=20, file_timeout=50)


class Process:
    """It never ends by itself. `script` has what its journal gains, by the second."""

    pid, returncode, lost_its_keeper, crashed_in = 1, None, False, ""

    def __init__(self, folder, journal, script):
        self.folder, self.journal, self.script = folder, journal, script
        self.now, self.steps = 0, []

    def wait(self, seconds, bell=None):
        self.now += 1
        self.script.get(self.now, lambda journal: None)(self.journal)
        return False

    def at_a_hang(self):
        return Hang()

    def at_an_interrupt(self, limit):
        return Hang()

    fatal_signal = ""

    def poll(self, may_read=False):
        pass

    def stuck_ranks(self, tree):
        return None

    def __getattr__(self, name):
        """As its own evidence, inspector and reaper, it notes what is done to it."""
        is_noted = name in ("take_stacks", "interrupt", "terminate", "kill")
        return lambda *_: (is_noted and self.steps.append(name)) or ""


@pytest.fixture
def watch(monkeypatch, tmp_path):
    def watch(journal, script=None, control=None, **terms):
        process = Process(tmp_path, journal, script or {})
        monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: process.now))
        monkeypatch.setattr(watchdog, "Reaper", lambda *_, **__: process)
        terms = watchdog.Watch(**{"settings": SETTINGS, "startup_limit": 10} | terms)
        ending = watchdog.Watchdog(process, process, process, terms, control or Control()).run()
        return process.now, ending.killed_for.message, process.steps

    return watch


@pytest.mark.parametrize(
    ("journal", "second", "said"),
    [
        (journal_of(None, {}, None), 12, "hung in start-up or collection"),
        (journal_of("ab", {"a": "pass"}, None), 12, "hung outside any test"),
        (journal_of("a", {"a": "hang"}, None), 8, "timed out after 1s"),
        (journal_of("a", {"a": "pass"}, None), 22, "exit-timeout of 20s"),
        (journal_of("a", {"a": "pass"}, 0), 22, "exit-timeout of 20s"),
    ],
)
def test_each_phase_has_its_deadline(watch, journal, second, said):
    ended_at, message, steps = watch(journal)
    assert (ended_at, steps) == (second, ["take_stacks", "terminate", "kill"]) and said in message


def test_each_file_that_a_shared_process_collects_has_the_whole_limit(watch):
    script = dict.fromkeys([9, 18, 27], lambda journal: journal.apply(Step.COLLECTING, path=""))
    assert watch(journal_of(None, {}, None), script)[0] == 38


def test_a_cut_unit_is_in_its_exit_after_its_last_test(watch):
    script = {1: lambda journal: journal.apply(Step.CUT, to_run=1)}
    assert "exit-timeout" in watch(journal_of("abc", {"a": "pass"}, None), script)[1]


def test_the_files_and_the_runs_end_interrupt_before_they_kill(watch):
    patient = {1: lambda journal: journal.apply(Step.LIMIT, limit=0)}
    gently = ["take_stacks", "interrupt", "terminate", "kill"]
    ended = watch(journal_of("a", {"a": "hang"}, None), patient, file_deadline=50)
    assert ended == (51, "killed at the file-timeout of 50s", gently)
    for level in (StopLevel.EXPIRE, StopLevel.STOP):
        assert watch(journal_of("a", {"a": "hang"}, None), control=Control(level))[2] == gently
