"""Settings: what is valid, what wins, and what an error says."""

import contextlib
import os
import random
import sys
import textwrap

import pytest

import testlanes
from testlanes.config.patterns import PatternIndex, Patterns
from testlanes.config.sources import Sources
from testlanes.model.errors import UsageError
from testlanes.model.invocation import Invocation
from testlanes.model.placeholders import fill
from testlanes.system import system


@pytest.fixture
def load(tmp_path):
    def load(text="", env=None, name="run-tests.toml", cwd=".", **invocation):
        (tmp_path / name).write_bytes(
            text if isinstance(text, bytes) else textwrap.dedent(text).encode()
        )
        return Sources(Invocation(**invocation), env or {}, os.path.normpath(tmp_path / cwd))

    return load


LAYERS = """
    jobs = 1
    retries = 1
    timeout = 1
    env = { A = "top", B = "top" }
    pytest-args = ["--top"]
    [lanes.x]
    jobs = 2
    retries = 2
    timeout = 2
    env = { B = "lane" }
    pytest-args = ["--lane"]
    [[override]]
    files = ["**/test_*camera*.py"]
    retries = 3
    timeout = "30m"
    [[override]]
    files = ["a/"]
    retries = 4
    pytest-args = ["--override"]
"""


def test_what_wins(load):
    sources = load(LAYERS)
    camera = sources.settings("x", "a/b/test_my_camera.py")
    assert (sources.settings().retries, sources.settings("x", "test_a.py").retries) == (1, 2)
    assert (camera.retries, camera.timeout, camera.env) == (4, 1800, {"A": "top", "B": "lane"})
    assert load(LAYERS, {"RUN_TESTS_JOBS": "5"}).settings("x").jobs == 5
    assert load(LAYERS, {"RUN_TESTS_JOBS": ""}).settings("x").jobs == 2
    flags = {"jobs": "6", "retries": "7", "timeout": "8"}
    sources = load(LAYERS, {"RUN_TESTS_JOBS": "5"}, flags=flags, pytest_args=("--given",))
    camera = sources.settings("x", "a/test_camera.py")
    assert (camera.jobs, camera.retries, camera.timeout) == (6, 7, 1800)
    assert camera.pytest_args == ("--top", "--lane", "--override", "--given")
    assert sources.settings("x", "test_a.py").timeout == 8


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("timeout", "1.5", 1.5),
        ("timeout", "90s", 90),
        ("timeout", "1h", 3600),
        ("memory-limit", "512M", 2**29),
        ("memory-limit", "1.5GiB", 3 * 2**29),
        ("devices", "0, 4-6,GPU-a1-b2", ("0", "4", "5", "6", "GPU-a1-b2")),
        ("device-mask", "001", "001"),
        ("filter", "a, b,,", ("a", "b")),
        ("filter", "1", ("1",)),
        ("marker", "null", "null"),
        ("jobs", "auto", system.usable_cpus()),
    ],
)
def test_values(load, key, text, value):
    assert getattr(load(flags={key: text}).settings(), key.replace("-", "_")) == value


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *[("timeout", it) for it in ("-1", "nan", "inf", "1e999", "5 days", "1.2.3", "")],
        *[("memory-limit", it) for it in ("512", "lots", "-1G")],
        *[("devices", it) for it in ("3-1", "0,0", "0,,1", "gpu0", "0-99999999999")],
        *[("device-mask", it) for it in ("2", "X1", "1x", "1XX")],
        *[("jobs", it) for it in ("0", "-1", "1.5", "many")],
        ("retries", "-1"),
    ],
)
def test_a_bad_flag_is_named(load, key, text):
    with pytest.raises(UsageError, match=f"^--{key}: "):
        load(flags={key: text})


def test_a_bad_variable_is_named(load):
    with pytest.raises(UsageError, match=r"^ISAACLAB_TEST_DEVICES: "):
        load(env={"ISAACLAB_TEST_DEVICES": "cuda"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("timeuot = 3", ["'timeuot'", "Did you mean 'timeout'?"]),
        ("default-lanes = ['x']", ["Define lanes under [lanes]."]),
        ("jobs = 1\n[tool.run-tests.lanes.x]", ["every table with the tool.run-tests prefix"]),
        ("env = { A = '{foo}' }", ["The nearest: ", "'tmp'"]),
        ("pytest_args = []", ["Did you mean 'pytest-args'?"]),
        ("[lanes.a]\nmarkers = 'x'", ["'lanes.a.markers'", "Did you mean 'marker'?"]),
        ("watch = []", ["belongs in a lane"]),
        ("[[override]]\nfiles = []\njobs = 2", ["override[1].jobs", "belongs in the top"]),
        ("[[override]]\ntimeout = 1", ["override[1].files"]),
        ("[override]\nfiles = []", ["[[override]]"]),
        ("paths = 'tests'", ["paths", "Expected array, got str", '["tests"]']),
        ("paths = ['a.py::test']", ["names a test"]),
        ("retries = '2'", ["retries", "Expected int"]),
        ("timeout = true", ["timeout", "got bool"]),
        ("timeout = 2026-01-01", ["timeout"]),
        ("start = 'frok'", ["start", '"fork"']),
        ("env = { A = 1 }", ["env", "Expected str"]),
        ("env = { A = '{temp}' }", ["{temp} is not a placeholder", "'tmp'"]),
        ("pytest-args = ['-m', 'x']", ["--marker"]),
        ("skip = ['a.py']", ["skip", "the reason"]),
        ("[skip]\n'a.py::test' = 'x'", ["names a test"]),
        ("group = 'g'", ["'g' has no limit"]),
        ("[groups]\ng = 0", ["groups"]),
        ("[lanes.a]\nexpect-tests = { min = 3, max = 1 }", ["expect-tests"]),
        ("[lanes.sweep]\n[partitions]\np = ['swep']", ["Did you mean 'sweep'?"]),
        ("[lanes.a]\n[partitions]\na = ['a']", ["both a lane and a partition"]),
        ("default-lanes = ['a']", ["neither a lane nor a partition"]),
        ("jobs = ", ["not valid TOML", "at "]),
        ("jobs = 1".encode("utf-16"), ["save it as UTF-8"]),
    ],
)
def test_a_config_error_names_the_file_the_key_and_the_way_out(load, text, said):
    with pytest.raises(UsageError) as caught:
        load(text)
    message = f"{caught.value.message} {caught.value.hint}"
    assert [it for it in ["run-tests.toml", *said] if it not in message] == []


def test_the_nearest_config_with_our_settings_is_found(load, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/pyproject.toml").write_text("[project]\nname = 'other'")
    text = b"\xef\xbb\xbf[tool.run-tests]\r\npaths = ['tests']\r\n"
    assert load(text, name="pyproject.toml", cwd="a").settings().paths == (str(tmp_path / "tests"),)
    with pytest.raises(UsageError, match=r"both run-tests\.toml and pyproject\.toml"):
        load("jobs = 1")
    assert load("jobs = 3", name="ci.toml", config="ci.toml").settings().jobs == 3


def test_a_misspelt_table_is_not_passed_over(load):
    with pytest.raises(UsageError, match=r"tool\.run_tests"):
        load("[tool.run_tests]\njobs = 2", name="pyproject.toml")


def test_lanes_must_agree_on_what_a_run_has_one_of(load):
    sources = load("[lanes.a]\ndevices = '0'\n[lanes.b]\ndevices = '1'\n[lanes.c]")
    assert sources.run_settings(["a", "c"]).devices == ("0",)
    with pytest.raises(UsageError, match="set devices differently"):
        sources.run_settings(["a", "b"])


def test_braces_on_the_command_line_stay_unless_they_are_a_placeholder(load):
    (argument,) = load(pytest_args=('{"a": {"b": "{slot}{x}"}}',)).settings().pytest_args
    assert fill(argument, {"slot": "3"}) == '{"a": {"b": "3{x}"}}'


@pytest.mark.parametrize(
    ("mask", "gpus", "devices"),
    [
        ("", None, ["cpu", "cuda:0"]),
        ("110", 0, ["cpu"]),
        ("0011", None, ["cuda:1", "cuda:2"]),
        ("10X", 3, ["cpu", "cuda:1", "cuda:2"]),
    ],
)
def test_active_devices(monkeypatch, mask, gpus, devices):
    monkeypatch.setenv("RUN_TESTS_DEVICE_MASK", "")
    monkeypatch.setenv("ISAACLAB_TEST_DEVICES", mask)
    assert testlanes.active_devices(gpus) == devices


def test_an_open_ended_mask_needs_the_number_of_gpus(monkeypatch):
    monkeypatch.setenv("RUN_TESTS_DEVICE_MASK", "00X")
    with pytest.raises(ValueError, match="pass the number of GPUs"):
        testlanes.active_devices()


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups")
def test_auto_jobs_obey_the_cgroups_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    for quota, cpus in (("max", 8), ("250000", 3), ("9900000", 8)):
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        assert system.usable_cpus(tmp_path) == cpus


def test_all_of_a_files_errors_come_at_once_each_with_its_key(load):
    text = """
        timeuot = 3
        env = { OMP_NUM_THREADS = 1, FINE = "1", DEBUG = true }
        default-lanes = ["b"]
        [lanes.a]
        retries = "2"
        [skip]
        jobs = 2
    """
    with pytest.raises(UsageError, match="has 5 errors") as caught:
        load(text)
    keys = ["'timeuot'", "OMP_NUM_THREADS: Expected str", "DEBUG:", "lanes.a.retries", "skip.jobs"]
    assert [key for key in [*keys, "default-lanes"] if key not in caught.value.message] == []
    assert "[...]" not in caught.value.message and "FINE" not in caught.value.message


def test_the_index_finds_exactly_the_patterns_that_match():
    rng = random.Random(0)
    words = ["tests", "test_gpu", "a", "test_[ab]", "x y", ".py", "**", "*", "?", "/", "/", "\\["]

    def text(parts):
        return "".join(rng.choices(parts, k=rng.randint(1, 5)))

    sets = []
    while len(sets) < 200:
        with contextlib.suppress(ValueError):
            sets.append(Patterns([text(words), rng.choice(["", "!", "./"]) + text(words)]))
    index, matches = PatternIndex(sets), 0
    for path in (text([*words[:6], "/", "test_a", "["]) for _ in range(300)):
        expected = [number for number, patterns in enumerate(sets) if patterns.match(path)]
        assert index.matching(path) == expected
        matches += len(expected)
    assert matches > 300
