"""What goes into the HTML page."""

import json
import re
from dataclasses import replace

import pytest

from made_up_runs import case, file_of, log_of, mixed_run, process, run_of
from testlanes.model.results import (
    PRE_SCAN,
    SKIP_LIST,
    LeftOut,
    Outcome,
    Shard,
    Status,
)
from testlanes.report import page_limits
from testlanes.report.html import render_html
from testlanes.store.merge import merge


def data_of(run, read_log=log_of):
    page = render_html(run, read_log)
    return json.loads(re.search(r'application/json">(.*?)</script>', page)[1])


def logs_in(data):
    return [attempt["log"] for file in data["files"] for attempt in file["attempts"]]


@pytest.mark.parametrize(
    ("exit_code", "verdict"),
    [(0, "Passed"), (1, "Failed"), (5, "No tests selected"), (130, "Interrupted")],
)
def test_the_verdict_needs_no_script(exit_code, verdict):
    page = render_html(replace(mixed_run(), exit_code=exit_code), log_of)
    assert f"<h1>{verdict}</h1>" in page
    assert (
        f"<title>{verdict}: 2 failed of 6 tests in 6 files, 1 file broken outside any test, 1 flaky, 1 file left out, 1m40s</title>"
        in page
    )


def test_only_red_and_flaky_files_have_their_logs_read():
    files = [file_of(status.value, status) for status in Status]
    wanted = ["timeout", "crashed", "error", "failed", "not-run", "flaky"]
    read = []
    render_html(run_of(*files), lambda path: read.append(path) or "")
    assert read == [f"{name}.log" for name in wanted]


@pytest.mark.parametrize("filler", ["x", "\x00"])
def test_logs_keep_their_head_and_tail_within_the_budget(monkeypatch, filler):
    files = [file_of(f"test_{number}.py", Status.FAILED) for number in range(50)]
    log = "first" + filler * 2**21 + "last"
    monkeypatch.setattr(page_limits, "LOG_BUDGET", 200_000)
    logs = logs_in(data_of(run_of(*files), lambda _: log))
    assert sum(map(len, logs)) == 200_000
    assert all(re.fullmatch("first.*cut from the middle.*last", log, re.DOTALL) for log in logs)


def test_when_logs_are_too_many_the_worst_get_the_room(monkeypatch):
    monkeypatch.setattr(page_limits, "LOG_BUDGET", 2 * page_limits.LOWEST_LOG_LIMIT)
    statuses = (Status.FLAKY, Status.FAILED, Status.CRASHED)
    logs = logs_in(data_of(run_of(*(file_of(status.value, status) for status in statuses))))
    assert logs == [log_of("crashed.log"), log_of("failed.log"), None]


def test_only_the_longest_texts_are_cut_to_fit_the_budget(monkeypatch):
    monkeypatch.setattr(page_limits, "TEXT_BUDGET", 10_000)
    tests = [case("test", Outcome.FAILED, detail="x" * size) for size in (2000, 9000, 90_000)]
    (file,) = data_of(run_of(file_of("test_a.py", Status.FAILED, tests)))["files"]
    assert [len(row[-1]["detail"]) for row in file["tests"]] == [2000, 4000, 4000]


def test_each_process_has_the_status_of_what_ran_in_it():
    statuses = {
        file["path"]: [attempt["status"] for attempt in file["attempts"]]
        for file in data_of(mixed_run())["files"]
    }
    assert statuses["test_crash.py"] == ["crashed", "passed"]
    assert statuses["test_flaky.py"] == ["failed", "flaky"]


def test_a_green_part_of_a_run_says_that_it_is_incomplete():
    file = file_of("test_a.py", Status.PASSED, [case("test")])
    shard = run_of(
        file, exit_code=0, shard=Shard(index=1, total=2), hints=("coverage is incomplete",)
    )
    partial = merge([("1.json", shard)], partial=True)
    markup = render_html(partial, log_of).partition("<script")[0]
    assert "<h1>Incomplete</h1>" in markup and "shard 2/2 is missing" in markup
    assert "Passed" not in markup and data_of(partial)["notes"] == ["coverage is incomplete"]
    assert "<h1>Passed (shard 1 of 2)</h1>" in render_html(shard, log_of)


def test_what_another_lane_ran_is_neither_left_out_nor_deselected():
    def left(path, lane, step=PRE_SCAN):
        return LeftOut(path=path, lane=lane, step=step, reason="")

    leaky = [process(leaked=("sleep",))]
    run = run_of(
        file_of("both.py", Status.PASSED, [case("one")], leaky, "a", deselected=2),
        file_of("both.py", Status.PASSED, [case("two")], lane="b", deselected=2),
        file_of("only_b.py", Status.PASSED, [case("one")], lane="b"),
        left_out=(left("only_b.py", "a"), left("none.py", "a"), left("none.py", "b", SKIP_LIST)),
    )
    assert [(it["path"], it["step"]) for it in data_of(run)["leftOut"]] == [("none.py", SKIP_LIST)]
    assert "3 files, 1 deselected, 1 file left out, 1 leaked process, " in render_html(run, log_of)
