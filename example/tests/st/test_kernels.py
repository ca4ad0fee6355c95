import pytest

import simulator


@pytest.mark.faulty
@pytest.mark.parametrize("kernel", ["matmul", "null_pointer", "deadlock", "softmax"])
def test_launch(kernel):
    assert simulator.launch_kernel(kernel) == "done"
