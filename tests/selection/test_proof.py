"""The expression parser and the partition proof, against brute force through pytest's evaluator."""

import itertools
import random

import pytest
from _pytest.mark.expression import Expression

from testlanes.model.errors import UsageError
from testlanes.selection.expression import columns, parse, truth_table
from testlanes.selection.filters import PathRule
from testlanes.selection.partition import MAX_MARKERS, LaneShape, prove

MARKERS = ["a", "b", "c.d"]
COMBINATIONS = [set(it) for n in range(4) for it in itertools.combinations(MARKERS, n)]
FOLDERS = ["x", "x/y", "xy", "z"]
PATHS = [f"{folder}/{name}.py" for folder in FOLDERS for name in ("test_one", "test_cam")]


def random_expression(rng, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice(MARKERS)
    form = rng.choice(["not {}", "({})", "{} and {}", "{} or {}"])
    return form.format(random_expression(rng, depth - 1), random_expression(rng, depth - 1))


def holds_in_pytest(text, present):
    return Expression.compile(text).evaluate(lambda name, **_: name in present)


def test_expressions_mean_what_they_mean_to_pytest():
    rng = random.Random(1)
    tables, always = columns(len(MARKERS))
    for _ in range(300):
        text = random_expression(rng, 4)
        table = truth_table(parse(text), lambda it: tables[MARKERS.index(it.name)], always)
        for present in COMBINATIONS:
            row = sum(1 << MARKERS.index(name) for name in present)
            assert bool(table >> row & 1) == holds_in_pytest(text, present), text


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="no marker arguments yet")
def test_the_same_texts_are_malformed():
    rng = random.Random(2)
    tokens = [
        "a",
        "a[1]/b",
        "and",
        "or",
        "not",
        "(",
        ")",
        "a(k=1)",
        "a(k='x y', j=None)",
        "=",
        "!",
        "a()",
    ]
    for _ in range(3000):
        text = " ".join(rng.choices(tokens, k=rng.randint(1, 5)))
        try:
            Expression.compile(text)
        except Exception:
            with pytest.raises(UsageError, match="malformed"):
                parse(text)
        else:
            parse(text)


def random_lanes(rng):
    """Mostly near a true partition, so that both verdicts are common."""
    first, second = random_expression(rng), random_expression(rng)
    texts = [first, f"not ({first}) and ({second})", f"not ({first}) and not ({second})"]
    lanes = [[text, ("x", "z"), ()] for text in texts]
    for _ in range(rng.randint(0, 2)):
        lane, change = rng.choice(lanes), rng.randrange(5)
        if change == 0:
            lane[0] = random_expression(rng)
        elif change == 1:
            lane[1] = tuple(rng.sample(FOLDERS, 2))
        elif change == 2:
            lane[2] = (PathRule("exclude-paths", ("x/y",)),)
            lanes += [[lane[0], ("x/y",), ()]] * rng.randint(0, 1)
        else:
            lane[2] = (PathRule("exclude", ("cam",)),)
            lanes += [[lane[0], lane[1], (PathRule("filter", ("cam",)),)]] * (change - 3)
    return lanes


def takes(lane, path, present):
    text, folders, rules = lane
    excluded = {
        "exclude-paths": path.startswith("x/y/"),
        "exclude": "cam" in path,
        "filter": "cam" not in path,
    }
    walks = path.startswith(tuple(f"{it}/" for it in folders))
    return walks and not any(excluded[it.kind] for it in rules) and holds_in_pytest(text, present)


def test_the_proof_agrees_with_brute_force():
    rng, verdicts = random.Random(3), []
    for _ in range(150):
        lanes = random_lanes(rng)
        walked = tuple(f"{folder}/" for lane in lanes for folder in lane[1])
        wrong = [
            (present, takers)
            for path in PATHS
            if path.startswith(walked)
            for present in COMBINATIONS
            if len(
                takers := tuple(str(n) for n, it in enumerate(lanes) if takes(it, path, present))
            )
            != 1
        ]
        shapes = [
            LaneShape(name=str(n), expression=parse(text), paths=paths, rules=rules)
            for n, (text, paths, rules) in enumerate(lanes)
        ]
        defects = prove(shapes).defects
        assert bool(defects) == bool(wrong), lanes
        assert all((set(defect.present), defect.lanes) in wrong for defect in defects), lanes
        verdicts.append(bool(defects))
    assert 30 < sum(verdicts) < 120


def two_lanes(text):
    return [
        LaneShape(name=it, expression=parse(f"{it} ({text})"), paths=(".",)) for it in ("", "not")
    ]


def test_the_limit_on_markers():
    names = [f"m{n}" for n in range(MAX_MARKERS + 1)]
    at_limit = prove(two_lanes(" or ".join(names[1:])))
    assert not at_limit.defects and not at_limit.unprovable and not at_limit.rows
    assert prove(two_lanes(" or ".join(names))).too_large


def test_marker_arguments_are_beyond_the_proof():
    assert "arguments" in prove(two_lanes("device(kind='npu')")).unprovable[0]
