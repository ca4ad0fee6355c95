import zlib

import pytest

pytest.register_assert_rewrite("harness")

from harness import Suite  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One in n of the cases under `sampled(n)` is kept. By name, so a new test moves no other."""
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and zlib.crc32(item.nodeid.encode()) % sampled.args[0]:
            item.add_marker(pytest.mark.thorough)


@pytest.fixture
def suite(tmp_path):
    built = Suite(tmp_path)
    yield built
    built.close()


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.spawn)])
def start(request):
    """The option for each launcher."""
    return f"--start={request.param}"
