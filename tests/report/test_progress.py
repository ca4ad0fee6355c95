"""What a heartbeat says of the files that are running."""

from testlanes.model.plan import Job, Plan
from testlanes.model.settings import Settings
from testlanes.report.progress import LiveProgress


def test_the_time_beside_a_test_is_its_own_and_not_its_files():
    job = Job(id=0, path="test_a.py", target="test_a.py", settings=Settings())
    progress = LiveProgress(Plan(root="", settings=Settings(), jobs=(job,), found=1, lanes=()))
    progress.start(job)
    progress.now = 70
    assert progress.heartbeat().endswith("running test_a.py (70s)")
    progress.enter_test(0, "test_a.py::test_b")
    progress.now = 77
    assert progress.heartbeat().endswith("running test_a.py::test_b (7s)")
