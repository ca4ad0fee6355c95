"""The HTML page in Chromium and in Firefox."""

import shutil
import statistics
from dataclasses import replace

import pytest
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.keys import Keys

import browsers
from harness import PRINTED_PYTEST
from made_up_runs import case, file_of, large_run, log_of, mixed_run, process, run_of
from testlanes.model.results import (
    PRE_SCAN,
    Artifact,
    Fault,
    Known,
    LaneResult,
    LeftOut,
    Options,
    Outcome,
    Problem,
    Status,
    WarningGroup,
)
from testlanes.store.comparison import compared

pytestmark = pytest.mark.browser

MARKUP = "</script><!--<script>window.ran=1</script><img src=x onerror=window.ran=1>&amp;$data"
HOSTILE = MARKUP + "\x00\x1b[31m\x1b]0;\x07\ud800\u2028é"
HOSTILE_SHOWN = MARKUP + "\\x00\\x1b]0;\\x07\\ud800\u2028é"


@pytest.fixture(scope="module", params=browsers.PROGRAMS)
def browser(request, tmp_path_factory):
    if missing := [it for it in browsers.PROGRAMS[request.param] if not shutil.which(it)]:
        pytest.skip(f"needs {missing[0]}")
    opened = browsers.Page(request.param, tmp_path_factory.mktemp(request.param))
    yield opened
    opened.driver.quit()


@pytest.fixture
def page(browser):
    """A script error or a request fails the test."""
    browser.errors.clear()
    yield browser
    assert [error.text for error in browser.errors if "Security-Policy" not in error.text] == []
    assert browser.evaluate("performance.getEntriesByType('resource').length") == 0


RED_SUITE = {
    "test_crash.py": """
        import ctypes, threading, time
        def test_before(): print("noise\\n" * 500)
        def test_segfault():
            for _ in range(30): threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
            ctypes.string_at(0)
    """,
    "test_hang.py": "import pytest, time\n@pytest.mark.timeout(0.2)\ndef test_hangs(): time.sleep(99)",
    "test_import.py": "import absent",
    "test_math.py": """
        import events
        def test_sum(): assert 1 + 1 == 3
        def test_key(): {}["shape"]
        def test_flaky(): assert not events.first_time("flaky"), "port in use"
    """,
}


def test_the_first_screen_of_a_real_run_names_every_culprit(page, suite):
    assert suite.write(RED_SUITE).run("-j2", "--retries=1", "--html=r.html").code == 1
    for width in (1280, 390):
        page.visit((suite.root / "r.html").as_uri(), width)
        assert page.texts("#failures .row .name") == [
            "test_hang.py::test_hangs",
            "test_crash.py::test_segfault",
            "test_import.py",
            "test_math.py::test_sum",
            "test_math.py::test_key",
        ]
        causes = ["timed out", "SIGSEGV", "No module named", "== 3", "KeyError"]
        assert all(it in why for it, why in zip(causes, page.texts("#failures .why"), strict=True))
        assert max(page.each("#failures .row", "node.getBoundingClientRect().bottom")) < 844
    assert page.text("#flaky .name") == "test_math.py::test_flaky"
    assert [it[:6] for it in page.texts("#flaky li")] == ["failed", "passed"]

    rerun = page.text("#failures pre")
    page.click("#failures .row", "test_segfault")
    assert page.texts("dialog pre")[-1].endswith(f"{PRINTED_PYTEST} test_crash.py::test_segfault")
    assert page.texts("dialog pre")[0].splitlines()[2].startswith("Current thread")
    page.click("dialog summary", "and its log")
    page.settle()
    (offset,) = page.each("mark.fault", "node.offsetTop - node.parentNode.scrollTop")
    assert 0 <= offset < 100 and "SIGSEGV" in page.text("mark.fault")

    shutil.rmtree(suite.root / ".run-tests")
    again = suite.shell(rerun)
    assert set(again.tests) == {"test_hangs", "test_segfault", "test_sum", "test_key"}
    assert again.statuses["test_import.py"] == "error"


def test_the_address_of_a_failure_opens_it_and_back_works(page):
    page.open(mixed_run())
    page.click(".count.failed")
    page.click("tbody a", "test_sum")
    assert page.texts("mark") == ["E   assert 1 == 2"] and "captured words" in page.texts("pre")
    address = page.driver.current_url
    page.click("dialog a", "Show its file")
    page.back()
    assert page.text("dialog[open] h3 .name") == "test_fail.py::test_sum"
    page.back()
    assert page.texts("dialog[open]") == [] and page.rows() == ["test_fail.py::test_sum"]
    page.back()
    assert len(page.rows()) == 6
    page.visit(address)
    assert page.text("dialog[open] h3 .name") == "test_fail.py::test_sum"
    page.press(Keys.ESCAPE)
    assert page.texts("dialog[open]") == [] and "test=" not in page.driver.current_url
    page.visit(address.replace("test_sum", "test_gone"))
    assert "does not have it" in page.text("dialog[open]")


def test_the_keyboard_reaches_everything_and_shows_where_it_is(page):
    page.open(mixed_run())
    for _ in range(60):
        page.press(Keys.TAB)
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        if page.evaluate("document.activeElement.tagName") == "CANVAS":
            break
    assert page.text("#tooltip .name") == "test_ok.py"
    page.press(Keys.ARROW_DOWN, Keys.ARROW_UP, Keys.ARROW_RIGHT, Keys.ENTER)
    assert log_of("1.log") in page.texts("dialog[open] pre")
    page.press(Keys.ESCAPE)
    assert page.evaluate("document.activeElement.tagName") == "CANVAS"


BROKEN_WORDS = """(() => {
  const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = texts.nextNode());) {
    for (const word of node.parentNode.closest("pre, script") ? [] : node.data.matchAll(/[A-Za-z0-9]+/g)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
})()"""


def test_a_phone_has_whole_words_and_targets_for_a_finger(page):
    name = "TestInverseKinematics::test_converges_from_singular_configurations[float64-cuda]"
    long = file_of(
        "source/simulation/test_articulation_solver.py", Status.FAILED, [case(name, Outcome.FAILED)]
    )
    page.open(replace(mixed_run(), files=(long, *mixed_run().files)), width=390)
    for step in (
        page.unfold_all,
        lambda: page.click(".count.failed"),
        lambda: page.click("tbody a"),
    ):
        step()
        assert page.evaluate(BROKEN_WORDS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        size = "[node.textContent, Math.min(node.offsetWidth, node.offsetHeight)]"
        targets = page.each("a, button, input, select, summary, canvas", size)
        assert [text for text, least in targets if 0 < least < 44] == []


def test_a_baseline_marks_what_is_new_fixed_and_slower(page):
    before = [case("test_slow", duration=2.0), case("test_mac")]
    baseline = run_of(
        file_of("test_ok.py", Status.PASSED, before, lane="x86"),
        file_of(
            "test_crash.py",
            Status.CRASHED,
            [case("test_boom", Outcome.CRASHED), case("test_after", Outcome.FAILED)],
            lane="arm",
        ),
    )
    page.open(compared(mixed_run(), baseline, "main.json"))
    assert [text.endswith("new") for text in page.texts("#failures .who")] == [True, True, False]
    assert page.texts("#failures .who")[2].endswith("failed before")
    assert page.texts("#changes .name") == ["test_crash.py::test_after", "test_ok.py::test_slow"]
    assert "2.00s to 20.00s" in page.text("#changes") and "2 new" in page.text("header p")


def test_ranks_split_files_and_shared_cards(page):
    ranked = process(
        devices=("0",),
        rank_logs=("r0.log", "r1.log"),
        device_memory=2**30,
        peak_device_memory=2**31,
    )
    pieces = [process(slot=1, devices=("0",)), process(slot=2, reason="split")]
    page.open(
        run_of(
            file_of("test_mpi.py", Status.FAILED, [case("test", Outcome.FAILED)], [ranked]),
            file_of("test_long.py", Status.PASSED, [case("test")], pieces),
        )
    )
    assert page.texts(".remark") == ["", "split in 2"] and "device 0, shared" in page.texts(
        ".place"
    )
    assert "took 2.0G of device memory, and declared 1.0G" in page.text("#leaks")
    page.click("tbody a", "test_mpi.py")
    assert {log_of("r0.log"), log_of("r1.log")} <= set(page.texts("dialog pre"))
    assert page.text(".neighbours .name") == "test_long.py"


def test_all_else_that_the_run_said_is_shown(page):
    page.open(mixed_run())
    assert page.texts(".problem") == [
        "device 2 was retired",
        "lane arm has flaky tests, and fail-on-flaky is set",
    ]
    assert page.text(".note") == "forking is off"
    assert "--maxfail was hit" in page.text("#not-run")
    assert page.texts("#flaky li") == ["failed: address in use", "passed"]
    assert page.texts("#left-out .entry > *") == ["test_ik.py", "never passes"]
    assert page.text("#warnings .message") == "old API"
    assert page.text("#coverage pre") == "TOTAL 91%"


def test_a_log_that_is_gone_is_said_to_be(page):
    page.open(mixed_run(), lambda _: "")
    page.click("#failures .row", "test_boom")
    page.unfold_all()
    assert "empty or gone when this page was written: 1.log" in page.text("dialog")


def test_a_run_of_nothing(page):
    page.open(run_of(exit_code=5, lanes=(LaneResult(name=None),)))
    assert "the run selected no test" in page.text(".problem")
    assert page.text(".position") == "No file matches"


def test_search_takes_words_from_names_and_messages(page):
    page.open(mixed_run())
    page.search("COLLECTION")
    assert page.rows() == ["test_import.py"]
    page.search("metal test_ok")
    assert page.rows() == ["test_ok.py::test_mac"]
    page.search("address in use")
    assert page.rows() == ["test_flaky.py::test_port"]
    page.search("test_crash")
    assert page.rows() == ["test_crash.py"]
    page.click("#links a", "Timeline")
    assert page.rows() == ["test_crash.py"] and page.each("input", "node.value") == ["test_crash"]


def test_stacks_by_process_artifacts_and_known_failures(page):
    stacks = "=== pytest (pid 1) ===\nin join\n\n=== worker (pid 2) ===\nin spin"
    kept = process(artifacts="a.artifacts", artifact_files=(Artifact(name="cuda.core", size=9),))
    known = Known(reason="no fp8", expect="fail", happened=Outcome.CRASHED)
    tests = [
        case("test_hangs", Outcome.TIMEOUT, detail=stacks),
        case("test_fp8", Outcome.XFAILED, known=known),
    ]
    page.open(run_of(file_of("test_a.py", Status.TIMEOUT, tests, [kept])))
    assert page.text("#known b") == "no fp8"
    page.click("#failures .row")
    assert page.texts("dialog pre")[:3] == ["in join", "in spin", "a.artifacts/cuda.core"]
    assert "worker (pid 2)" in page.text("dialog")
    drag = ActionChains(page.driver, duration=0).click_and_hold(page.each("dialog pre", "node")[0])
    drag.w3c_actions.pointer_action.move_to_location(5, 400)
    drag.release().perform()
    assert len(page.texts("dialog[open]")) == 1


def test_columns_sort_both_ways(page):
    page.open(mixed_run())
    page.click("th button", "Duration")
    longest_first = page.rows()
    assert longest_first[:3] == ["test_crash.py", "test_ok.py", "test_fail.py"]
    page.click("th button", "Duration")
    assert page.rows() == longest_first[::-1]
    page.click("th button", "File")
    assert page.rows() == sorted(longest_first)


def test_status_and_lane_filter_together(page):
    page.open(mixed_run())
    page.click(".chip.crashed")
    page.click(".chip.passed")
    assert page.rows() == ["test_crash.py", "test_ok.py"]
    page.choose_lane("x86")
    assert page.rows() == ["test_ok.py"]
    page.choose_lane("arm")
    page.click(".tally .count.flaky")
    assert page.rows() == ["test_flaky.py::test_port"]


def test_a_row_leads_to_its_file_and_tests(page):
    page.open(mixed_run())
    page.click("tbody .name", "test_crash.py")
    page.click("dialog[open] a", "List its 2 tests")
    assert page.rows() == ["test_crash.py::test_boom", "test_crash.py::test_after"]
    page.click("tbody .name", "test_boom")
    assert page.texts("dialog[open] pre") == [
        "in launch_kernel",
        "pytest -x test_crash.py::test_boom",
    ]


def test_the_timeline_shows_start_up_tests_gaps_and_resumes(page):
    page.open(mixed_run())
    places = ["slot 0", "slot 1", *["device 0, shared"] * 2, "device 1", "device 2"]
    assert page.texts(".place") == places
    assert page.texts("canvas + .busy") == ["90%", "37%", "25%", "40%", "25%", "0%"]
    painted = [page.painted(0, fraction) for fraction in (0.05, 0.3, 0.45, 0.65, 0.9)]
    assert painted == ["start-up", "passed", "idle", "crashed", "passed"]
    page.point(0, 0.45)
    assert page.text("#tooltip") == "Idle for 10.00s, from 40.00s"
    page.point(0, 0.9)
    assert page.text("#tooltip p") == "resume"
    page.point(0, 0.9, presses=True)
    assert log_of("2.log") in page.texts("dialog[open] pre")


def test_the_timeline_zooms(page):
    page.open(mixed_run())
    page.point(0, 0.52, 0.68, presses=True)
    assert {page.painted(0, fraction) for fraction in (0.01, 0.5, 0.99)} == {"crashed"}
    assert page.texts("dialog[open]") == []
    page.click(".controls button", "All")
    page.click(".controls button", "+")
    assert page.text(".range") == "25.00s to 1m15s"


def test_each_worker_has_its_own_slots_and_devices(page):
    attempts = [process(worker=name, devices=("0",)) for name in ("w10", "w2")]
    page.open(run_of(file_of("test_a.py", Status.PASSED, attempts=attempts), devices=("0",)))
    places = ["w2 · slot 0", "w10 · slot 0", "w2 · device 0", "w10 · device 0"]
    assert page.texts(".place") == places


def test_the_theme_can_be_switched(page):
    page.open(mixed_run())
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))"
    assert page.evaluate(red) > 200
    page.click("#theme")
    assert page.evaluate(red) < 50
    assert page.painted(0, 0.65) == "crashed"


def test_copy_on_an_artifact_gives_its_path(page):
    files = (
        Artifact(name="gpu.dump", size=999),
        Artifact(name="big", size=2**31, was_too_large=True),
    )
    kept = process(artifacts="/logs/7.artifacts", artifact_files=files)
    page.open(run_of(file_of("test_a.py", Status.CRASHED, [case("test", Outcome.CRASHED)], [kept])))
    page.evaluate("void (navigator.clipboard.writeText = async (text) => (window.copied = text))")
    page.click("#failures .row")
    page.click("dialog .copy")
    assert page.evaluate("window.copied") == "/logs/7.artifacts/gpu.dump"
    assert page.text("dialog figcaption") == "Artifact: gpu.dump (999 bytes)Copied"
    assert "big (2.0G, deleted: over the limit)" in page.text("dialog")


def test_a_flaky_test_offers_the_log_of_each_try(page, suite):
    source = """
        import events, os
        def test_flaky():
            if events.first_time("crash"): os.abort()
            assert not events.first_time("failure"), "port in use"
    """
    assert suite.write({"test_a.py": source}).run("--retries=2", "--html=r.html").code == 0
    page.visit((suite.root / "r.html").as_uri())
    page.click("#flaky .row")
    page.unfold_all()
    titles = [text for text in page.texts("dialog summary > span") if "its log" in text]
    assert titles == [f"Process {n} and its log (try {n})" for n in (1, 2, 3)]
    crashed, failed, passed = page.texts("dialog .log pre")
    assert "Aborted" in crashed and "port in use" in failed and "port in use" not in passed


def test_known_failures_have_one_name_and_count_apart(page):
    known = Known(reason="no fp8", expect="fail", happened=Outcome.CRASHED)
    tests = [
        *(case(f"test_fp8[{n}]", Outcome.XFAILED, known=known) for n in range(2)),
        case("test_hangs", Outcome.SKIPPED, known=replace(known, expect="skip")),
        case("test_own_xfail", Outcome.XFAILED),
        case("test_own_skip", Outcome.SKIPPED),
    ]
    page.open(run_of(file_of("test_a.py", Status.PASSED, tests), exit_code=0))
    counts = ["2 known failures", "1 known skip", "1 xfailed", "1 skipped"]
    assert "2 known failures, 1 known skip" in page.text("header p")
    assert page.texts(".tally .count")[:4] == counts
    columns = dict(zip(page.texts("th"), page.texts("td"), strict=True))
    assert (columns["Skipped"], columns["Known failures"]) == ("2", "3")
    page.unfold_all()
    assert page.texts("#known .badge") == ["known failure", "known failure", "known skip"]
    page.click(".count.known-failure")
    assert page.texts("tbody .badge") == ["known failure"] * 2
    assert page.text(".chip[aria-pressed=true]") == "known failure 2"
    page.click("tbody a")
    assert page.text("dialog .badge") == "known failure"
    page.click("dialog a", "Show its file")
    assert page.text("dialog h3 .aside").startswith(" · ".join(counts))


def test_escape_after_a_click_on_the_timeline_keeps_the_process_and_the_view(page):
    page.open(mixed_run())
    page.point(0, 0.8, 0.95, presses=True)
    view = page.text(".range")
    page.point(0, 0.5, presses=True)
    page.press(Keys.ESCAPE)
    assert page.text(".range") == view
    page.press(Keys.ENTER)
    assert log_of("2.log") in page.texts("dialog[open] pre")


def test_the_page_stays_still_behind_a_dialog(page):
    page.open(mixed_run())
    page.click("#failures .row")
    top = page.evaluate("scrollY")
    assert page.scroll_by_wheel(300) == top
    page.press(Keys.ESCAPE)
    assert page.scroll_by_wheel(300) > top


def test_the_top_bar_is_one_row_on_a_phone(page):
    page.open(mixed_run(), width=390)
    assert page.evaluate("document.querySelector('nav').offsetHeight") < 60
    page.click("#menu")
    assert max(page.each("#links a", "node.getBoundingClientRect().right")) <= 390
    page.click("#links a", "Timeline")
    assert not any(page.each("#links a", "node.offsetHeight"))
    assert 44 < page.each("#timeline", "node.getBoundingClientRect().top")[0] < 100
    assert page.each("nav", "node.getBoundingClientRect().top") == [0]


@pytest.mark.parametrize("search", ["", "test_ok"])
def test_a_link_of_the_top_bar_moves_the_focus(page, search):
    page.open(mixed_run())
    page.search(search)
    page.click("#links a", "Timeline")
    page.press(Keys.TAB)
    assert page.evaluate("document.activeElement.closest('section')?.id") == "timeline"
    assert page.each("input", "node.value") == [search]


def two_lanes():
    left_out = LeftOut(path="test_ok.py", lane="arm", step=PRE_SCAN, reason="no arm marker")
    options = Options(words=(), pytest_args=(), shell="sh")
    return replace(mixed_run(), left_out=(left_out, *mixed_run().left_out), options=options)


def test_the_lane_menu_filters_the_whole_page(page):
    page.open(two_lanes())
    whole = page.text("main")
    page.choose_lane("arm")
    assert page.text("h1") == "Failed (all lanes)"
    assert (
        page.text("header p")
        == "Lane arm: 1 failed of 3 tests in 2 files, 1 flaky, 2 files left out"
    )
    assert page.texts("#failures .name") == ["test_crash.py::test_boom"]
    assert page.text("#failures pre") == "run-tests test_crash.py::test_boom --lane arm"
    assert page.texts(".tally .count") == [
        "1 crashed",
        "1 flaky",
        "1 passed",
        "1 crashed",
        "1 flaky",
    ]
    assert [page.painted(0, fraction) for fraction in (0.3, 0.65)] == ["idle", "crashed"]
    page.point(0, 0.3)
    assert page.text("#tooltip").startswith("Idle, or in other lanes, for 50.00s")
    assert page.rows() == ["test_crash.py", "test_flaky.py"]
    assert page.texts("#not-run") == [] and "Not run" not in page.texts("#links a")
    page.unfold_all()
    assert page.texts("#left-out .name") == ["test_ik.py", "test_ok.py"]
    page.click(".tally .count.passed")
    assert page.rows() == ["test_crash.py::test_after"]
    page.visit(page.driver.current_url)
    assert page.texts("#failures .name") == ["test_crash.py::test_boom"]
    page.visit(page.driver.current_url.partition("#")[0] + "#in-lane=arm")
    page.choose_lane("All lanes")
    assert page.text("main") == whole


def test_choosing_a_lane_keeps_the_section_that_is_being_read(page):
    page.open(two_lanes())
    page.click("#links a", "Timeline")
    page.each("select", "node.focus()")
    page.press(Keys.ARROW_DOWN)
    assert page.text("header p").startswith("Lane arm")
    assert 44 < page.each("#timeline", "node.getBoundingClientRect().top")[0] < 100


def test_each_lane_has_its_totals(page):
    page.open(two_lanes())
    assert page.texts(".lane .link") == ["arm", "x86"]
    assert page.texts(".lane .badge") == ["crashed", "error"]
    assert "1 failed of 3 tests in 4 files, 1 file broken" in page.texts(".lane p")[1]
    page.click(".lane .count.passed")
    assert page.rows() == ["test_crash.py::test_after"]
    page.back()
    page.click(".lane .link", "x86")
    assert page.texts("#failures .name") == ["test_import.py", "test_fail.py::test_sum"]


def test_listing_a_files_tests_does_not_choose_its_lane_for_the_page(page):
    files = [
        file_of("test_a.py", Status.FAILED, [case(it, Outcome.FAILED)], lane=it) for it in "ab"
    ]
    page.open(run_of(*files))
    page.click("tbody a")
    page.click("dialog a", "List its 1 test")
    assert page.rows() == ["test_a.py::a"] and len(page.texts("#failures a.row")) == 2


def test_search_reaches_stacks_output_artifacts_and_left_out_files(page):
    kept = process(
        artifacts="logs/7.artifacts", artifact_files=(Artifact(name="gpu.dump", size=9),)
    )
    first_try = case(
        "test_io", Outcome.FAILED, detail="in open_socket", output="port 8080 is taken"
    )
    flaky = case("test_io", Outcome.FLAKY, earlier=(first_try,))
    dumping = file_of("test_gpu.py", Status.FLAKY, [flaky], [kept], "arm")
    page.open(replace(mixed_run(), files=(dumping, *mixed_run().files)))
    for text, name, remark in [
        ("launch_kernel", "test_crash.py::test_boom", "in launch_kernel"),
        ("captured words", "test_fail.py::test_sum", "captured words"),
        ("open_socket", "test_gpu.py::test_io", "in open_socket"),
        ("8080", "test_gpu.py::test_io", "port 8080 is taken"),
        ("no module", "test_import.py", "No module named x"),
        ("gpu.dump", "test_gpu.py", "logs/7.artifacts/gpu.dump"),
        ("test_ik", "test_ik.py", "skip list: never passes"),
        ("never passes", "test_ik.py", "skip list: never passes"),
        ("test_late", "test_late.py", "--maxfail was hit"),
    ]:
        page.search(text)
        assert (page.rows(), page.texts(".remark")) == ([name], [remark])


MILLISECONDS_OF_EACH_KEY = """[...arguments[0]].map((_, at) => {
  const input = document.querySelector("input"), start = performance.now();
  input.value = arguments[0].slice(0, at + 1);
  input.dispatchEvent(new Event("input"));
  return performance.now() - start;
})"""


def test_search_of_a_hundred_thousand_tests_keeps_up_with_typing(page):
    page.open(large_run())
    times = page.evaluate(MILLISECONDS_OF_EACH_KEY, "assertionerror: tensors")
    assert page.text(".position") == "1 to 50 of 10,000 tests"
    assert statistics.median(times) < 300


def test_an_allowed_exit_is_in_the_details_of_its_process(page):
    crash = Fault(status=Status.CRASHED, message="killed by SIGSEGV", detail="in ~Simulator")
    excused = process(exit_code=None, signal="SIGSEGV", allowed_exit=crash)
    page.open(run_of(file_of("test_a.py", Status.PASSED, [case("test")], [excused]), exit_code=0))
    page.search("~Simulator")
    page.click("tbody a")
    assert "SIGSEGV (allowed)" in page.texts("dialog dd")
    assert "Excused by allow-at-exit" in page.text("dialog")
    assert page.text("dialog .message") == "killed by SIGSEGV"
    assert page.text("dialog pre") == "in ~Simulator"


def test_hostile_text_stays_text_and_fits_a_phone(page):
    text = HOSTILE
    texts = {"message": text, "detail": text, "output": text, "properties": ((text, text),)}
    test = case(text, Outcome.FAILED, earlier=(case(text, Outcome.FAILED, **texts),), **texts)
    fault = Fault(status=Status.ERROR, message=text, detail=text)
    names = {"signal": text, "log": text, "worker": text, "command": text}
    attempt = process(devices=(text,), leaked=(text,), fault=fault, **names)
    run = run_of(
        file_of(text, Status.FAILED, [test], [attempt], text, fault=fault, message=text),
        **dict.fromkeys(("root", "started_at", "coverage"), text),
        **dict.fromkeys(("notes", "selections", "devices"), (text,)),
        lanes=(LaneResult(name=text),),
        properties=((text, text),),
        problems=(Problem(exit_code=1, message=text),),
        left_out=(LeftOut(path=text, lane=text, step=text, reason=text),),
        warnings=(WarningGroup(message=text, location=text, nodeid=text, count=1),),
    )
    page.open(run, lambda _: text, width=390)
    page.unfold_all()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.point(0, 0.5)
    page.search("</script><!--")
    assert page.rows() == [HOSTILE_SHOWN]
    page.click("tbody .name")
    assert set(page.texts("pre, .problem, .note, h3 .name")) == {HOSTILE_SHOWN}
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert len(page.texts("script")) == 2


def test_the_policy_stops_a_script_that_is_not_the_pages(browser):
    browser.open(mixed_run())
    script = "Object.assign(document.createElement('script'), {text: 'window.ran = 1'})"
    assert browser.evaluate(f"document.body.append({script}), window.ran") is None


def test_a_hundred_thousand_tests_make_a_small_document(page):
    page.open(large_run())
    page.click(".cause summary", "10,000 failures in 1,000 files")
    page.click(".cause .more")
    assert len(page.texts(".cause a.row")) == 100
    page.click("#results .segmented button", "Tests")
    page.click("th button", "Duration")
    page.click(".next")
    assert page.text(".position") == "51 to 100 of 100,000 tests"
    assert page.rows()[0] == "tests/test_1998.py::test_case[49]"
    assert page.evaluate("document.querySelectorAll('*').length") < 5000
    page.search("test_1234.py [7]")
    assert page.rows() == ["tests/test_1234.py::test_case[7]"]
