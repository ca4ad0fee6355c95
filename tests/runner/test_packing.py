"""Sharing cards by memory, on seeded, simulated suites."""

import random
from collections import Counter

import pytest

from testlanes.model.plan import Worker
from testlanes.runner.ordering import Load, packing_order, simulate
from testlanes.runner.scheduler import Need, Scheduler


def scheduler_for(sizes, share=1):
    scheduler = Scheduler({}, share)
    memory = {str(number): size for number, size in enumerate(sizes)}
    scheduler.add_worker(Worker(slots=999, devices=tuple(memory), memory=memory))
    return scheduler


@pytest.mark.parametrize("seed", range(5))
def test_no_card_is_ever_over_its_capacity(seed):
    rng = random.Random(seed)
    for _ in range(30):
        sizes, share = rng.choices([12, 24, 48], k=rng.randint(1, 4)), rng.randint(1, 3)
        scheduler = scheduler_for(sizes, share)
        needs = [
            Need(
                reservation=n,
                devices=rng.choice([1, 1, 1, 2]),
                memory=rng.choice([0, rng.randint(1, 50)]),
            )
            for n in range(30)
        ]
        for need in needs:
            scheduler.submit(need, first=rng.random() < 0.2)
        ended, running = [need.reservation for need in scheduler.withdraw_impossible()], []
        assert set(ended) == {
            it.reservation for it in needs if sum(size >= it.memory for size in sizes) < it.devices
        }
        while running := running + list(iter(scheduler.place_next, None)):
            loads = Counter()
            for placement in running:
                for card in map(int, placement.devices):
                    loads[card] += needs[placement.reservation].memory or sizes[card] // share
            assert all(load <= sizes[card] for card, load in loads.items())
            ended.append(running.pop(rng.randrange(len(running))).reservation)
            scheduler.finish(ended[-1])
        assert sorted(ended) == list(range(30))


@pytest.mark.parametrize("large", [{"memory": 9}, {"memory": 0}, {"memory": 6, "devices": 2}])
def test_an_endless_stream_of_small_needs_starves_no_large_one(large):
    stream = 500
    for seed in range(10):
        rng, scheduler = random.Random(seed), scheduler_for([10, 10])
        running = []
        for reservation in range(stream):
            small = {"memory": rng.randint(1, 3)}
            scheduler.submit(
                Need(
                    reservation=reservation,
                    **{"devices": 1} | (large if reservation == 20 else small),
                )
            )
        while 20 not in running:
            if running:
                scheduler.finish(running.pop(0 if rng.random() < 0.3 else -1))
            running += [placement.reservation for placement in iter(scheduler.place_next, None)]
        # With no room kept for it, it would start only once the stream had dried up.
        assert max(running) < stream - 100


def simulated_suite(seed):
    """1, 2 or 4 cards, with 40 to 80 files each: most need little, and a tenth do not say."""
    rng = random.Random(seed)
    cards, size = rng.choice([1, 2, 4]), rng.choice([16, 24, 40, 80])
    loads = []
    for reservation in range(cards * rng.randint(40, 80)):
        kind = rng.random()
        memory = 0 if kind < 0.1 else rng.randint(1, size if kind < 0.3 else size // 4)
        need = Need(
            reservation=reservation,
            devices=2 if cards > 1 and rng.random() < 0.05 else 1,
            memory=memory,
        )
        loads.append(Load(need, memory / size or 1, min(rng.lognormvariate(3, 0.8), 300)))
    return [size] * cards, loads


def lower_bound(cards, loads):
    """No schedule is shorter than the longest file, or than the work that fills the cards.

    Beside a need over `1 - least`, nothing of `least` or more fits, so among those it fills a card.
    And a small file keeps from its card those large ones that do not fit beside it.
    """

    def work(least):
        shares = [
            1 if it.fraction > 1 - least + 1e-9 else it.fraction * (it.fraction >= least)
            for it in loads
        ]
        return sum(
            share * it.seconds * it.need.devices for share, it in zip(shares, loads, strict=True)
        )

    def with_its_rivals(small):
        rivals = [small, *(it for it in loads if it.fraction > 1 - small.fraction + 1e-9)]
        return sum(it.seconds * it.need.devices for it in rivals)

    smalls = [load for load in loads if load.fraction <= 0.5]
    filled = [*map(work, {0, *(load.fraction for load in smalls)}), *map(with_its_rivals, smalls)]
    return max(max(load.seconds for load in loads), max(filled) / cards)


def test_a_run_is_near_the_lower_bound():
    ratios = []
    for seed in range(200):
        sizes, loads = simulated_suite(seed)
        order = packing_order(loads, len(sizes), scheduler_for(sizes).idle_copy)
        ratios.append(simulate(order, scheduler_for(sizes))[0] / lower_bound(len(sizes), loads))
    best, *_, second_worst, worst = sorted(ratios)
    assert best >= 1 - 1e-9 and second_worst <= 1.15 and worst <= 1.17
