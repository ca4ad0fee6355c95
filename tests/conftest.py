import pytest

pytest.register_assert_rewrite("harness")

from harness import Suite  # noqa: E402


@pytest.fixture
def suite(tmp_path):
    built = Suite(tmp_path)
    yield built
    built.close()


@pytest.fixture(params=["fork", "spawn"])
def start(request):
    """The option for each launcher."""
    return f"--start={request.param}"
