from collections import Counter

import pytest

pytest.register_assert_rewrite("harness")

from harness import Suite  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the cases of a test that is `sampled(n)`, all but every n-th are thorough."""
    seen = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.thorough)
            seen[item.function] += 1


@pytest.fixture
def suite(tmp_path):
    built = Suite(tmp_path)
    yield built
    built.close()


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.spawn)])
def start(request):
    """The option for each launcher."""
    return f"--start={request.param}"
