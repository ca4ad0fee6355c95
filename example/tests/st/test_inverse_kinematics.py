import simulator


def test_reaches_the_target():
    assert simulator.solve([0, 0, 1])
