import pytest

import simulator


@pytest.mark.arm_ci
def test_thumbnail():
    assert simulator.render(2, 1) == [[0, 0]]


def test_full_frame():
    assert len(simulator.render(1920, 1080)) == 1080
