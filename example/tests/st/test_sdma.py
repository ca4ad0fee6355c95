import pytest

import simulator

pytestmark = pytest.mark.sdma


def test_copy():
    assert simulator.copy(b"tensor") == b"tensor"


@pytest.mark.sdma_fault
def test_a_corrupt_copy_is_noticed():
    with pytest.raises(OSError, match="checksum"):
        simulator.copy(b"tensor", corrupt=True)
