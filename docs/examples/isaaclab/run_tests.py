"""Runs Isaac Lab's tests with run-tests, as its CI jobs' variables ask.

Call it from the top of the repository. Its own arguments go on to run-tests:

    ./isaaclab.sh -p tools/run_tests.py

run-tests reads CI_MARKER and ISAACLAB_TEST_DEVICES itself.
"""

import os
import sys
from pathlib import Path

import tomllib

ROOT = Path.cwd()


def take(name: str) -> str:
    """Returns a variable and removes it, since run-tests would read some in its own way."""
    return os.environ.pop(name, "").strip()


def take_list(name: str, separator: str = ",") -> list[str]:
    return [item.strip() for item in take(name).split(separator) if item.strip()]


def read_toml(path: str) -> dict:
    try:
        return tomllib.loads((ROOT / path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path}: {error}")


def take_node_ids() -> list[str]:
    node_ids = take_list("TEST_NODE_IDS", "\n")
    path, key = take("TEST_NODE_IDS_FILE"), take("TEST_NODE_IDS_KEY")
    if path or key:
        if not (path and key):
            sys.exit("TEST_NODE_IDS_FILE and TEST_NODE_IDS_KEY go together: set both")
        listed = read_toml(path).get(key)
        if not listed or not isinstance(listed, list):
            sys.exit(f"{path} has no list of node ids under {key!r}")
        node_ids += map(str, listed)
    return node_ids


def matches(path: str | Path, texts: list[str]) -> bool:
    return any(text in (ROOT / path).as_posix() for text in texts)


def from_root(texts: list[str]) -> str:
    """Returns texts for run-tests, which looks in paths from the root, not in absolute ones."""
    if matches("", texts):
        return "test_"
    found = [*Path("scripts").rglob("test_*.py"), *Path("source").rglob("test_*.py")]
    paths = [path.as_posix() for path in found if matches(path, texts)]
    only_absolute = [path for path in paths if not any(text in path for text in texts)]
    return ",".join([*texts, *sorted(only_absolute)])


def selection() -> list[str]:
    filters, excludes = take_list("TEST_FILTER_PATTERN"), take_list("TEST_EXCLUDE_PATTERN")
    names = [Path(name).name for name in take_list("TEST_INCLUDE_FILES")]
    index, count = take("TEST_SHARD_INDEX"), take("TEST_SHARD_COUNT")
    words = []
    if filters:
        words += ["--filter", from_root(filters)]
    if excludes:
        words += ["--exclude", from_root(excludes)]

    # A file that is named wins over the skip list, and turns sharding off.
    if node_ids := take_node_ids():
        for path in (node_id.partition("::")[0] for node_id in node_ids):
            if matches(path, excludes) or (filters and not matches(path, filters)):
                sys.exit(f"{path} has a node id to run, but the filter or the exclusion drops it")
        words += ["--no-skip-list", *node_ids]
    elif names:
        words += ["--no-skip-list", "--include-files", ",".join(names)]
    elif index and count:
        if not index.isdecimal():
            sys.exit(f"TEST_SHARD_INDEX is {index!r}: give a number from 0")
        words += ["--shard", f"{int(index) + 1}/{count}"]

    if take("TEST_QUARANTINED_ONLY") == "true":
        words += ["--lane", "quarantined"]
        if not read_toml("run-tests.toml")["lanes"]["quarantined"]["include-files"]:
            # An empty list is no filter to run-tests.
            words += ["--exclude", "test_"]
    elif take("TEST_CUROBO_ONLY") == "true":
        words += ["--lane", "curobo"]

    if take("ISAACSIM_CI_SHORT") == "true":
        if os.environ.get("CI_MARKER"):
            sys.exit("ISAACSIM_CI_SHORT and CI_MARKER each name a marker: set only one")
        words += ["--marker", "isaacsim_ci"]
    if expression := take("TEST_K_EXPR"):
        words += ["-k", expression]
    return words


def main() -> None:
    if os.environ.get("ISAACLAB_TEST_QUEUE"):
        sys.exit("run-tests has no queue: start one run with --devices auto --device-mask 00X")
    jobs = take("TEST_JOBS")
    words = ["--jobs", jobs if jobs.isdecimal() and int(jobs) > 0 else "1"]
    words += ["--junit-xml", f"tests/{take('TEST_RESULT_FILE') or 'full_report.xml'}"]
    words += [*selection(), *sys.argv[1:]]
    os.execv(sys.executable, [sys.executable, "-m", "testlanes", *words])


if __name__ == "__main__":
    main()
