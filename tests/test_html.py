"""The HTML report: what goes into the page, and how it behaves in headless Chromium."""

import itertools
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from testlanes.model.results import (
    FORMAT,
    SKIP_LIST,
    Attempt,
    CaseResult,
    Fault,
    FileResult,
    LaneResult,
    LeftOut,
    Outcome,
    Problem,
    RunResult,
    Status,
    WarningGroup,
)
from testlanes.report import html
from testlanes.report.html import render_html

MARKUP = "</script><!--<script>window.ran=1</script><img src=x onerror=window.ran=1>&amp;$data"
HOSTILE = MARKUP + "\x00\x1b[31m\x1b]0;\x07\ud800\u2028é"
HOSTILE_SHOWN = MARKUP + "\\x00\\x1b]0;\\x07\\ud800\u2028é"


def process(started=0.0, duration=1.0, **fields):
    defaults = {"exit_code": 0, "signal": None, "devices": (), "log": "a.log"}
    return Attempt(started=started, duration=duration, **defaults | fields)


def case(name, outcome=Outcome.PASSED, **fields):
    return CaseResult(nodeid=name, outcome=outcome, **{"attempt": 0} | fields)


def file_of(path, status, tests=(), attempts=None, lane=None, **fields):
    attempts = [process(log=f"{path}.log")] if attempts is None else attempts
    return FileResult(
        path=path,
        lane=lane,
        status=status,
        duration=sum(attempt.duration for attempt in attempts),
        attempts=tuple(attempts),
        tests=tuple(replace(test, nodeid=f"{path}::{test.nodeid}") for test in tests),
        **fields,
    )


def run_of(*files, **fields):
    return RunResult(files=files, **{"format": FORMAT, "exit_code": 1, "shard": None} | fields)


def log_of(path):
    return f"the text of {path}"


def data_of(run, read_log=log_of):
    page = render_html(run, read_log)
    return json.loads(re.search(r'application/json">(.*?)</script>', page)[1])


def logs_in(data):
    return [attempt["log"] for file in data["files"] for attempt in file["attempts"]]


def mixed_run():
    """100 s on two slots. Slot 0 is idle from 40 s to 50 s, and device 2 throughout."""
    passing = file_of(
        "test_ok.py",
        Status.PASSED,
        [case("test_slow", duration=20.0), case("test_mac", Outcome.SKIPPED, message="no Metal")],
        [process(0, 40, startup=10, devices=("0",), log="ok.log")],
        lane="x86",
    )
    crashing = file_of(
        "test_crash.py",
        Status.CRASHED,
        [
            case("test_boom", Outcome.CRASHED, message="SIGSEGV", detail="in launch_kernel"),
            case("test_after", attempt=1, duration=3.0),
        ],
        [
            process(50, 20, exit_code=None, signal="SIGSEGV", log="1.log", command="pytest -x"),
            process(70, 30, reason="resume", log="2.log"),
        ],
        lane="arm",
    )
    failure = case("test_sum", Outcome.FAILED, message="assert 1 == 2", detail="E   assert 1 == 2")
    failing = file_of(
        "test_fail.py",
        Status.FAILED,
        [replace(failure, output="captured words", duration=9.0)],
        [process(0, 25, slot=1, devices=("0", "1"), log="fail.log")],
        lane="x86",
    )
    first_try = case("test_port", Outcome.FAILED, message="address in use")
    flaky = file_of(
        "test_flaky.py",
        Status.FLAKY,
        [case("test_port", Outcome.FLAKY, attempt=1, earlier=(first_try,))],
        [process(25, 5, slot=1), process(30, 5, slot=1, reason="retry")],
        lane="arm",
    )
    broken = file_of(
        "test_import.py",
        Status.ERROR,
        attempts=[process(35, 2, slot=1)],
        fault=Fault(status=Status.ERROR, message="collection failed", detail="No module named x"),
        lane="x86",
    )
    unstarted = file_of("test_late.py", Status.NOT_RUN, [], [], "x86", message="--maxfail was hit")
    return run_of(
        *(passing, crashing, failing, flaky, broken, unstarted),
        duration=100.0,
        devices=("0", "1", "2"),
        lanes=(LaneResult(name="x86"), LaneResult(name="arm", fail_on_flaky=True)),
        problems=(Problem(exit_code=1, message="device 2 was retired"),),
        notes=("forking is off",),
        left_out=(LeftOut(path="test_ik.py", lane=None, step=SKIP_LIST, reason="never passes"),),
        warnings=(WarningGroup(message="old API", location="a.py:1", nodeid="t", count=3),),
        coverage="TOTAL 91%",
    )


def large_run():
    """100,000 tests in 2,000 files. A tenth of them fail, in half of the files."""
    detail = "    compare(left, right)\n" * 40 + "E   AssertionError: tensors differ"
    failure = {"outcome": Outcome.FAILED, "message": "tensors differ", "detail": detail}
    files = [
        file_of(
            f"tests/test_{number:04}.py",
            Status.FAILED if number % 2 else Status.PASSED,
            [
                case(f"test_case[{at}]", duration=number + at / 100, **fields)
                for at, fields in enumerate([failure if number % 2 else {}] * 10 + [{}] * 40)
            ],
            [process(number // 16 * 5, 5, startup=1, slot=number % 16, log=f"{number}.log")],
        )
        for number in range(2000)
    ]
    return run_of(*files, duration=625.0)


@pytest.mark.parametrize(
    ("exit_code", "verdict"),
    [(0, "Passed"), (1, "Failed"), (5, "No tests selected"), (130, "Interrupted")],
)
def test_the_verdict_needs_no_script(exit_code, verdict):
    page = render_html(replace(mixed_run(), exit_code=exit_code), log_of)
    assert f"<h1>{verdict}</h1>" in page
    assert f"<title>{verdict}: 2 failed of 6 tests in 6 files, 1m40s</title>" in page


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
    monkeypatch.setattr(html, "LOG_BUDGET", 200_000)
    logs = logs_in(data_of(run_of(*files), lambda _: log))
    assert sum(map(len, logs)) == 200_000
    assert all(re.fullmatch("first.*cut from the middle.*last", log, re.DOTALL) for log in logs)


def test_when_logs_are_too_many_the_worst_get_the_room(monkeypatch):
    monkeypatch.setattr(html, "LOG_BUDGET", 2 * html.SMALLEST_LOG_SHARE)
    statuses = (Status.FLAKY, Status.FAILED, Status.CRASHED)
    logs = logs_in(data_of(run_of(*(file_of(status.value, status) for status in statuses))))
    assert logs == [log_of("crashed.log"), log_of("failed.log"), None]


def test_only_the_longest_texts_are_cut_to_fit_the_budget(monkeypatch):
    monkeypatch.setattr(html, "TEXT_BUDGET", 10_000)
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


class Browser:
    """One tab of Chromium, driven over the DevTools pipe."""

    def __init__(self, folder):
        self.folder = folder
        self.ids = itertools.count(1)
        self.events = []
        self.unread = b""
        self.session = {}
        flags = [
            *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
            *("--remote-debugging-pipe", f"--user-data-dir={folder / 'profile'}"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
        ]
        # The pipe is descriptors 3 and 4, which only a shell can set without a preexec_fn.
        wiring = 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2'
        self.process = subprocess.Popen(
            ["sh", "-c", wiring, "sh", *flags, "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def attach(self):
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def close(self):
        # Chromium exits when its pipe closes.
        with self.process:
            self.process.stdin.close()
            try:
                self.process.wait(30)
            finally:
                self.process.kill()

    def receive(self):
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium exited"
            self.unread += chunk
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        request = {"id": next(self.ids), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self.receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, run, read_log=log_of, width=1280, scheme="light"):
        path = self.folder / f"report-{next(self.ids)}.html"
        path.write_text(render_html(run, read_log), encoding="utf-8")
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        media = [{"name": "prefers-color-scheme", "value": scheme}]
        self.send("Emulation.setEmulatedMedia", features=media)
        self.events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()
        self.settle()

    def evaluate(self, code):
        reply = self.send(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def settle(self):
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def each(self, selector, code):
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{nodes}.map(node => {code})")

    def texts(self, selector):
        return self.each(selector, "node.textContent")

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def click(self, selector, text=""):
        index = next(at for at, each in enumerate(self.texts(selector)) if text in each)
        self.evaluate(f"document.querySelectorAll({json.dumps(selector)})[{index}].click()")
        self.settle()

    def unfold_all(self):
        while self.each("details:not([open])", "node.open = true"):
            self.settle()

    def search(self, text):
        self.each("input", "(node.focus(), node.select())")
        self.send("Input.insertText", text=text)

    def rows(self):
        return self.texts("tbody .name")

    def point(self, kind, row, fraction):
        """Sends a mouse event to a fraction of the way along a row of the timeline."""
        self.each("#timeline", "node.scrollIntoView()")
        box = self.each("canvas", "node.getBoundingClientRect().toJSON()")[row]
        at = {"x": box["x"] + box["width"] * fraction, "y": box["y"] + box["height"] / 2}
        press = {} if kind == "mouseMoved" else {"button": "left", "clickCount": 1}
        self.send("Input.dispatchMouseEvent", type=kind, **at, **press)

    def painted(self, row, fraction):
        """The legend's name for the colour at a point of the timeline."""
        pixel = f"node.getContext('2d').getImageData(node.width * {fraction}, 22, 1, 1).data"
        *colour, alpha = self.each("canvas", f"[...{pixel}]")[row]
        swatch = "[getComputedStyle(node).backgroundColor, node.parentNode.textContent]"
        return dict(self.each(".legend .dot", swatch))[f"rgb{tuple(colour)}"] if alpha else "idle"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    try:
        browser.attach()
        yield browser
    finally:
        browser.close()


@pytest.fixture
def page(chromium):
    """The tab. A script error, a breach of the page's policy or a request fails the test."""
    yield chromium
    assert chromium.seen("Runtime.exceptionThrown") == []
    logged = [event["entry"] for event in chromium.seen("Log.entryAdded")]
    assert [entry for entry in logged if entry["level"] == "error"] == []
    urls = [event["request"]["url"] for event in chromium.seen("Network.requestWillBeSent")]
    assert len([url for url in urls if not url.startswith("data:")]) == 1


@pytest.mark.e2e
class TestInChromium:
    def test_failures_come_first_with_their_stacks_and_logs(self, page):
        page.open(mixed_run())
        assert page.texts("h2")[:3] == ["Failures", "Not run", "Flaky"]
        paths = page.texts("#failures article h3 .name")
        assert paths == ["test_crash.py", "test_import.py", "test_fail.py"]
        shown = {"in launch_kernel", "pytest -x", "No module named x", "captured words"}
        assert shown <= set(page.texts("#failures pre"))
        assert page.texts("mark") == ["E   assert 1 == 2"]
        page.click("#failures summary", "Process 1 and its log")
        assert log_of("1.log") in page.texts("#failures pre")

    def test_all_else_that_the_run_said_is_shown(self, page):
        page.open(mixed_run())
        assert page.texts(".problem") == [
            "device 2 was retired",
            "lane arm has flaky tests, and fail-on-flaky is set",
        ]
        assert page.text(".note") == "forking is off"
        assert "--maxfail was hit" in page.text("#not-run")
        assert page.text("#flaky .message") == "address in use"
        assert page.text("#left-out .entry") == "test_ik.py never passes"
        assert page.text("#warnings .message") == "old API"
        assert page.text("#coverage pre") == "TOTAL 91%"

    def test_a_log_that_is_gone_is_said_to_be(self, page):
        page.open(mixed_run(), lambda _: "")
        page.unfold_all()
        assert "empty or gone when this page was written: 1.log" in page.text("#failures")

    def test_a_run_of_nothing(self, page):
        page.open(run_of(exit_code=5, lanes=(LaneResult(name=None),)))
        assert "the run selected no test" in page.text(".problem")
        assert page.text(".position") == "No file matches"

    def test_search_takes_words_from_names_and_messages(self, page):
        page.open(mixed_run())
        page.search("COLLECTION")
        assert page.rows() == ["test_import.py"]
        page.click("#results .segmented button", "Tests")
        assert page.text(".position") == "No test matches"
        page.search("metal test_ok")
        assert page.rows() == ["test_ok.py::test_mac"]

    def test_columns_sort_both_ways(self, page):
        page.open(mixed_run())
        page.click("th button", "Duration")
        longest_first = page.rows()
        assert longest_first[:3] == ["test_crash.py", "test_ok.py", "test_fail.py"]
        page.click("th button", "Duration")
        assert page.rows() == longest_first[::-1]
        page.click("th button", "File")
        assert page.rows() == sorted(longest_first)

    def test_status_and_lane_filter_together(self, page):
        page.open(mixed_run())
        page.click(".chip.crashed")
        page.click(".chip.passed")
        assert page.rows() == ["test_crash.py", "test_ok.py"]
        page.each("select", "(node.value = 'x86', node.dispatchEvent(new Event('change')))")
        assert page.rows() == ["test_ok.py"]
        page.click(".tally .count.flaky")
        assert page.rows() == ["test_flaky.py::test_port"]

    def test_a_row_leads_to_its_file_and_tests(self, page):
        page.open(mixed_run())
        page.click("tbody .name", "test_crash.py")
        page.click("dialog[open] button", "List its 2 tests")
        assert page.rows() == ["test_crash.py::test_boom", "test_crash.py::test_after"]
        page.click("tbody .name", "test_boom")
        assert page.text("dialog[open] pre") == "in launch_kernel"

    def test_the_timeline_shows_start_up_tests_gaps_and_resumes(self, page):
        page.open(mixed_run())
        places = ["slot 0", "slot 1", "device 0", "device 0", "device 1", "device 2"]
        assert page.texts(".place") == places
        assert page.texts("canvas + .busy") == ["90%", "37%", "25%", "40%", "25%", "0%"]
        painted = [page.painted(0, fraction) for fraction in (0.05, 0.3, 0.45, 0.65, 0.9)]
        assert painted == ["start-up", "passed", "idle", "crashed", "passed"]
        page.point("mouseMoved", 0, 0.45)
        assert page.text("#tooltip") == "Idle for 10.00s, from 40.00s"
        page.point("mouseMoved", 0, 0.9)
        assert page.text("#tooltip p") == "resume"
        page.point("mousePressed", 0, 0.9)
        page.point("mouseReleased", 0, 0.9)
        assert log_of("2.log") in page.texts("dialog[open] pre")

    def test_the_timeline_zooms(self, page):
        page.open(mixed_run())
        page.point("mousePressed", 0, 0.52)
        page.point("mouseReleased", 0, 0.68)
        assert {page.painted(0, fraction) for fraction in (0.01, 0.5, 0.99)} == {"crashed"}
        assert page.texts("dialog[open]") == []
        page.click(".controls button", "All")
        page.click(".controls button", "+")
        assert page.text(".range") == "25.00s to 1m15s"

    def test_each_worker_has_its_own_slots_and_devices(self, page):
        attempts = [process(worker=name, devices=("0",)) for name in ("w10", "w2")]
        page.open(run_of(file_of("test_a.py", Status.PASSED, attempts=attempts), devices=("0",)))
        places = ["w2 · slot 0", "w10 · slot 0", "w2 · device 0", "w10 · device 0"]
        assert page.texts(".place") == places

    def test_the_theme_follows_the_system_until_it_is_switched(self, page):
        page.open(mixed_run(), scheme="dark")
        red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))"
        assert page.evaluate(red) < 50
        page.click("#theme")
        assert page.evaluate(red) > 200
        assert page.painted(0, 0.65) == "crashed"

    def test_hostile_text_stays_text_and_fits_a_phone(self, page):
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
        page.point("mouseMoved", 0, 0.5)
        page.search("</script><!--")
        assert page.rows() == [HOSTILE_SHOWN]
        page.click("tbody .name")
        assert set(page.texts("pre, .problem, .note, h3 .name")) == {HOSTILE_SHOWN}
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        assert len(page.texts("script")) == 2

    def test_the_policy_stops_a_script_that_is_not_the_pages(self, chromium):
        chromium.open(mixed_run())
        script = "Object.assign(document.createElement('script'), {text: 'window.ran = 1'})"
        assert chromium.evaluate(f"document.body.append({script}), window.ran") is None

    def test_a_hundred_thousand_tests_make_a_small_document(self, page):
        page.open(large_run())
        assert len(page.texts("#failures article")) == 15
        page.click("#failures > .steps > .more")
        assert len(page.texts("#failures article")) == 30
        page.click(".cause", "tensors differ")
        assert page.text(".position") == "1 to 50 of 10,000 tests"
        page.click(".chip.only")
        page.click("th button", "Duration")
        page.click(".next")
        assert page.text(".position") == "51 to 100 of 100,000 tests"
        assert page.rows()[0] == "tests/test_1998.py::test_case[49]"
        assert page.evaluate("document.querySelectorAll('*').length") < 5000
        page.search("test_1234.py [7]")
        assert page.rows() == ["tests/test_1234.py::test_case[7]"]
