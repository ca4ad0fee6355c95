import pytest

import simulator

pytestmark = pytest.mark.arm_ci


@pytest.mark.parametrize("size", [0, 1, 1024])
def test_add(size):
    assert simulator.add([1] * size, [2] * size) == [3] * size


def test_add_halves():
    assert simulator.add([0.5], [1]) == [1.5]


def test_sizes_must_agree():
    with pytest.raises(ValueError):
        simulator.add([1], [])
