"""The dispatcher and its ledgers, driven by made-up slots with random verdicts."""

import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import pytest

from journals import ATTEMPT, journal_of
from testlanes.execute.backend import WorkerLost, WorkersJoined
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Ending, Terms
from testlanes.execute.work import Closing, Opening, Unit, WorkDone
from testlanes.model import events
from testlanes.model.control import Control, StopLevel
from testlanes.model.plan import Job, Plan, Worker
from testlanes.model.results import Outcome
from testlanes.model.settings import Settings
from testlanes.runner.dispatcher import Dispatcher
from testlanes.runner.splitting import choose_cuts

# When the dispatcher passes it on, it has handled all that came before.
NEXT_STEP = events.Output(0, "")


@dataclass
class Running:
    work: object
    tests: list
    end: int
    fates: dict = field(default_factory=dict)


class Slots:
    """Each step, one of them runs one test or ends its work. `luck` is the chance of no fault."""

    def __init__(self, rng, plan, tests, workers, luck):
        self.rng, self.plan, self.tests, self.workers, self.luck = rng, plan, tests, workers, luck
        self.running, self.processes, self.level = {}, {}, StopLevel.RUN
        self.fates = defaultdict(list)
        self.bad_exits = self.steps = self.cuts = self.lost = self.collected = 0
        self.finished = Counter()
        # A process that has run one of these tests crashes at its exit, if it gets there.
        self.spoilers, self.spoilt = set(), set()

    def run(self):
        return Dispatcher(self.plan, self, self.emit, Control(), time.monotonic()).run()

    def open(self, post):
        self.post = post
        post(WorkersJoined(tuple(self.workers)))
        post(NEXT_STEP)

    def start(self, work):
        if work.placement.worker not in [worker.name for worker in self.workers]:
            return
        reservation = work.placement.reservation
        is_served = isinstance(work, Closing) or (isinstance(work, Unit) and work.is_shared)
        assert reservation not in self.running and is_served == (reservation in self.processes)
        tests = []
        if isinstance(work, Unit):
            assert not work.is_shared or work.job in self.processes[reservation].jobs
            tests = list(work.request.only or self.tests[work.job.id])
        is_one = isinstance(work, Unit) and work.request.first_only
        self.running[reservation] = Running(
            work, tests, min(len(tests), 1) if is_one else len(tests)
        )
        self.check_limits()

    def check_limits(self):
        alive = self.processes | {reservation: it.work for reservation, it in self.running.items()}
        for worker in self.workers:
            here = [work for work in alive.values() if work.placement.worker == worker.name]
            devices = [device for work in here for device in work.placement.devices]
            assert len(here) <= worker.slots and len(devices) == len(set(devices))
            assert len(here) < 2 or not any(work.job.settings.exclusive for work in here)
            assert sum(work.job.settings.group == "pair" for work in here) <= 2

    def cut(self, unit, position):
        if (running := self.running.get(unit.placement.reservation)) and running.work is unit:
            is_taken = len(running.fates) + 2 <= position and self.rng.random() < 0.8
            running.end = position if is_taken else running.end
            self.cuts += is_taken
            self.post(events.Cut(unit.job.id, unit.placement.reservation, is_taken))

    def set_level(self, level):
        self.level = level

    def close(self):
        pass

    def emit(self, event):
        if isinstance(event, events.FileFinished):
            self.finished[event.job] += 1
        if event is NEXT_STEP:
            self.steps += 1
            assert self.steps < 50_000, "the run does not end"
            if self.workers[1:] and self.is_unlucky() and self.is_unlucky():
                self.lose_a_worker()
            elif self.running:
                self.step(self.rng.choice(list(self.running.values())))
            self.post(NEXT_STEP)

    def is_unlucky(self):
        return self.rng.random() > self.luck

    def lose_a_worker(self):
        name = self.workers.pop().name
        self.lost += 1
        self.running = {k: v for k, v in self.running.items() if v.work.placement.worker != name}
        self.processes = {k: v for k, v in self.processes.items() if v.placement.worker != name}
        self.post(WorkerLost(name, "made up"))

    def step(self, running):
        work, fates = running.work, running.fates
        reservation = work.placement.reservation
        if isinstance(work, Opening):
            self.opened(work)
        elif "hang" in fates.values() or len(fates) >= running.end or self.level > StopLevel.RUN:
            self.ended(running)
        else:
            fate = self.rng.choice(["fail", "hang", "skip"]) if self.is_unlucky() else "pass"
            fates[running.tests[len(fates)]] = fate
            if work.may_split and not work.request.first_only:
                if len(fates) == 1:
                    points = tuple(range(1, len(running.tests)))
                    self.post(
                        events.Splittable(work.job.id, reservation, tuple(running.tests), points)
                    )
                where = {"job": work.job.id, "reservation": reservation, "done": len(fates)}
                self.post(events.Pace(**where, seconds_per_test=1, elapsed=1, cost=0.5))

    def opened(self, work):
        reservation = work.placement.reservation
        self.collected += len(work.jobs)
        del self.running[reservation]
        if self.is_unlucky():
            verdict = judge(journal_of(None, {}, None), Ending(returncode=-11), Terms())
            culprits = (self.rng.choice(work.jobs).id,)
            self.bad_exits += 1
            self.post(
                WorkDone(
                    reservation=reservation, verdict=verdict, attempt=ATTEMPT, culprits=culprits
                )
            )
        else:
            self.processes[reservation] = work
            self.post(
                WorkDone(
                    reservation=reservation, is_open=True, route=tuple(it.id for it in work.jobs)
                )
            )

    def ended(self, running):
        work, fates = running.work, running.fates
        reservation = work.placement.reservation
        for key, fate in fates.items():
            self.fates[work.job.id, key].append(fate)
        died = "hang" in fates.values()
        lives_on = isinstance(work, Unit) and work.is_shared and not died
        code = int("fail" in fates.values())
        if any((work.job.id, key) in self.spoilers for key in fates):
            self.spoilt.add(reservation)
        has_crashed = died or reservation in self.spoilt or self.is_unlucky()
        returncode = None if lives_on else -11 if has_crashed else code
        self.bad_exits += returncode == -11 and not died
        ended = None if died or lives_on else code
        cut_points = list(range(1, len(running.tests)))
        journal = journal_of(running.tests, fates, ended, to_run=running.end, cut_points=cut_points)
        was_drained = self.level > StopLevel.RUN
        ending = Ending(returncode=returncode, lives_on=lives_on, was_drained=was_drained)
        if not lives_on:
            self.processes.pop(reservation, None)
            self.spoilt.discard(reservation)
        del self.running[reservation]
        verdict = judge(journal, ending, Terms())
        self.post(
            WorkDone(reservation=reservation, verdict=verdict, attempt=ATTEMPT, is_open=lives_on)
        )


def plan_of(settings, run_settings=None):
    jobs = tuple(
        Job(id=number, path=f"{number}.py", target=f"{number}.py", settings=own)
        for number, own in enumerate(settings)
    )
    run_settings = run_settings or settings[0]
    return Plan(root="", settings=run_settings, jobs=jobs, found=0, lanes=(), groups={"pair": 2})


def random_run(rng, luck):
    devices = rng.choice([(), ("0", "1")])
    common = Settings(jobs=9, devices=devices, retries=rng.choice([0, 0, 1, 2]))
    kinds = [
        replace(
            common,
            isolate=rng.choice(["file", "test", "slot", "slot"]),
            split=rng.random() < 0.6,
            exclusive=rng.random() < 0.1,
            group=rng.choice(["", "", "pair"]),
            max_restarts=rng.choice([1, 100, 100]),
        )
        for _ in range(rng.randint(1, 3))
    ]
    settings = rng.choices(kinds, k=rng.randint(1, 8))
    plan = plan_of(settings, replace(common, maxfail=rng.choice([0, 0, 0, 2])))
    tests = [[f"t{n}" for n in range(rng.choice([0, 1, 3, 12]))] for _ in settings]
    workers = [
        Worker(name=name, host=name, slots=rng.randint(1, 4), devices=devices)
        for name in "ab"[: rng.randint(1, 2)]
    ]
    return Slots(rng, plan, tests, workers, luck)


@pytest.mark.parametrize("seed", range(8))
def test_every_run_ends_with_one_result_a_test_and_green_needs_every_witness(seed):
    rng, greens, cuts = random.Random(seed), 0, 0
    for _ in range(150):
        slots = random_run(rng, luck=rng.choice([0.7, 0.9, 0.99]))
        tally = slots.run()
        files = tally.files
        assert not slots.running and not slots.processes
        assert sorted(slots.finished) == list(range(len(slots.tests)))
        assert slots.plan.settings.retries or set(slots.finished.values()) == {1}
        for job, file in files.items():
            reported = [test.nodeid for test in file.tests]
            assert reported == slots.tests[job] or (not reported and file.status.is_red)
            for test in file.tests:
                fates = slots.fates[job, test.nodeid]
                assert slots.plan.settings.retries or len(fates) <= 1
                assert (test.outcome is Outcome.NOT_RUN) == (not fates)
                assert test.outcome is not Outcome.PASSED or "pass" in fates
                last = [it for it in fates if it != "skip"][-1:]
                is_redeemed = test.outcome is Outcome.FLAKY and "pass" in fates
                assert test.outcome.is_red or is_redeemed or last in ([], ["pass"])
        is_green = not tally.problems and not any(file.status.is_red for file in files.values())
        assert not (is_green and slots.bad_exits and not slots.plan.settings.retries)
        greens, cuts = greens + is_green, cuts + slots.cuts
    assert greens > 10 and cuts > 10


@pytest.mark.parametrize("seed", range(4))
def test_no_retry_hides_a_test_that_spoils_the_exit(seed):
    rng, redeemed = random.Random(seed), 0
    for _ in range(300):
        slots = random_run(rng, luck=rng.choice([0.9, 0.97]))
        keys = [(job, key) for job, keys in enumerate(slots.tests) for key in keys]
        slots.spoilers = set(rng.sample(keys, min(len(keys), 1)))
        tally = slots.run()
        is_green = not tally.problems and not any(it.status.is_red for it in tally.files.values())
        assert not (is_green and slots.spoilers)
        redeemed += any(file.counts[Outcome.FLAKY] for file in tally.files.values())
    assert redeemed > 20


@pytest.mark.parametrize("seed", range(2))
def test_without_faults_every_test_runs_once_and_passes(seed):
    rng = random.Random(seed)
    for _ in range(150):
        slots = random_run(rng, luck=1)
        assert not any(file.status.is_red for file in slots.run().files.values())
        expected = {(job, key): ["pass"] for job, keys in enumerate(slots.tests) for key in keys}
        assert slots.fates == expected


@pytest.mark.parametrize("tie", [{"exclusive": True}, {"devices": ("0",)}, {"split": False}])
def test_a_file_is_not_split_against_its_settings(tie):
    def cuts(**settings):
        plan = plan_of([Settings(**{"jobs": 4, "split": True} | settings)])
        workers = [Worker(slots=4, devices=("0",))]
        slots = Slots(random.Random(0), plan, [[str(n) for n in range(40)]], workers, luck=1)
        slots.run()
        return slots.cuts

    assert cuts() > 0 and cuts(**tie) == 0


def test_what_shared_processes_collect_stays_in_proportion_when_files_crash():
    def collected(files):
        plan = plan_of([Settings(jobs=2, isolate="slot")] * files)
        slots = Slots(random.Random(0), plan, [["a"]] * files, [Worker(slots=2)], luck=0.85)
        slots.run()
        return slots.collected

    assert collected(200) <= 200 * 8 and collected(2000) <= 2000 * 8


def test_cuts_leave_the_claimed_tests_and_each_share_pays():
    rng, made = random.Random(0), 0
    for _ in range(2000):
        end, each, cost = rng.randint(1, 60), rng.lognormvariate(-1, 1.5), rng.lognormvariate(0, 1)
        points = sorted(rng.sample(range(1, 70), rng.randint(0, 69)))
        done, helpers = rng.randrange(end), rng.randint(1, 7)
        pace = events.Pace(
            job=0, reservation=0, done=done, seconds_per_test=each, elapsed=0, cost=cost
        )
        cuts = choose_cuts(pace, points, end, helpers, cost)
        assert len(cuts) <= helpers and set(cuts) <= set(points)
        for start, stop in zip(cuts, [*cuts[1:], end], strict=False):
            assert start >= done + 2 and (stop - start) * each > cost
        made += bool(cuts)
    assert made > 200
