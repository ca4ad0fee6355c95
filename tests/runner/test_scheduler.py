"""The scheduler's rules, on random jobs, workers and finishing orders."""

import random
from collections import Counter

import pytest

from testlanes.model.plan import Worker
from testlanes.runner.scheduler import Need, Scheduler

LIMITS = {"g": 1, "h": 2}


def drain(scheduler):
    return list(iter(scheduler.place_next, None))


@pytest.mark.parametrize("seed", range(10))
def test_it_never_breaks_a_rule_and_always_finishes(seed):
    rng = random.Random(seed)
    for _ in range(30):
        share = rng.randint(1, 2)
        scheduler = Scheduler(LIMITS, share)
        workers = {
            name: Worker(
                name=name,
                host=rng.choice("AB"),
                slots=rng.randint(1, 4),
                devices=tuple(rng.sample("0123", rng.randint(0, 4))),
            )
            for name in "xyz"[: rng.randint(1, 3)]
        }
        needs = [
            Need(
                reservation=job,
                devices=rng.choice([0, 1, 1, 2, 4]),
                exclusive=rng.random() < 0.1,
                groups=tuple(rng.sample(sorted(LIMITS), rng.choice([0, 0, 1, 2]))),
            )
            for job in range(25)
        ]
        for worker in workers.values():
            scheduler.add_worker(worker)
        for need in needs:
            scheduler.submit(need)
        running, ended, retired = {}, [], set()
        while True:
            ended += [it.reservation for it in scheduler.withdraw_impossible()]
            for placement in drain(scheduler):
                worker = workers[placement.worker]
                assert len(set(placement.devices)) == needs[placement.reservation].devices
                assert (
                    set(placement.devices) <= set(worker.devices) and placement.slot < worker.slots
                )
                assert not retired & {(worker.host, it) for it in placement.devices}
                running[placement.reservation] = placement
            assert len({(it.worker, it.slot) for it in running.values()}) == len(running)
            for host in "AB":
                here = [it for it in running.values() if workers[it.worker].host == host]
                groups = Counter(group for it in here for group in needs[it.reservation].groups)
                assert all(count <= LIMITS[group] for group, count in groups.items())
                assert all(
                    n <= share for n in Counter(d for it in here for d in it.devices).values()
                )
                assert len(here) == 1 or not any(needs[it.reservation].exclusive for it in here)
            if not running:
                break
            done = running.pop(rng.choice(sorted(running)))
            scheduler.finish(done.reservation)
            ended.append(done.reservation)
            if done.devices and rng.random() < 0.05:
                scheduler.retire(done.worker, done.devices[0])
                retired.add((workers[done.worker].host, done.devices[0]))
        assert sorted(ended) == list(range(25)) and not scheduler.withdraw_all()


@pytest.mark.parametrize(
    "large", [{"devices": 4}, {"exclusive": True}, {"devices": 4, "groups": ("h",)}]
)
def test_a_large_request_does_not_starve(large):
    for seed in range(20):
        rng = random.Random(seed)
        scheduler = Scheduler(LIMITS)
        scheduler.add_worker(Worker(slots=4, devices=tuple("0123")))
        for job in range(50):
            scheduler.submit(Need(reservation=job, **(large if job == 6 else {"devices": 1})))
        started, running = [], []
        while 6 not in started:
            placed = [it.reservation for it in drain(scheduler)]
            started, running = started + placed, running + placed
            scheduler.finish(running.pop(rng.randrange(len(running))))
        assert started == list(range(7))


def test_a_job_passes_one_that_waits_for_something_else():
    scheduler = Scheduler(LIMITS)
    scheduler.add_worker(Worker(slots=9, devices=("0", "1")))
    needs = [
        {"groups": ("g",)},
        {"groups": ("g",)},
        {"devices": 1},
        {"devices": 2},
        {"devices": 1},
        {},
    ]
    for job, need in enumerate(needs):
        scheduler.submit(Need(reservation=job, **need))
    assert [it.reservation for it in drain(scheduler)] == [0, 2, 5]


def test_nothing_is_exclusive_beside_an_unkillable_process():
    scheduler = Scheduler({})
    scheduler.add_worker(Worker(slots=1))
    scheduler.submit(Need(reservation=0, exclusive=True))
    scheduler.note_survivors("")
    assert [it.reservation for it in scheduler.withdraw_impossible()] == [0]
