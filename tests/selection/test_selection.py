"""Which files run, through the real command."""

import json
import os

import pytest

from harness import COMMAND, FAILING, PASSING

pytestmark = pytest.mark.e2e

MARKED = "import pytest\n@pytest.mark.arm_ci\ndef test_marked(): pass\n"
BOOTS = "import events\nevents.signal('booted')\n" + PASSING
THREE = {"a/test_one.py": PASSING, "a/test_two.py": PASSING, "b/test_one_more.py": PASSING}


@pytest.mark.parametrize(
    "how", [{"options": ["--marker", "arm_ci"]}, {"env": {"CI_MARKER": "arm_ci"}}]
)
def test_only_marked_tests_run_and_other_files_are_never_imported(suite, how):
    suite.write({"test_a.py": MARKED + FAILING, "test_b.py": BOOTS})
    run = suite.run(*how.get("options", ()), env=how.get("env"))
    assert (run.code, run.outcomes) == (0, {"test_marked": "passed"})
    assert not suite.has("booted")
    assert run.listed[0].startswith("run-tests: 1 of 2 files, 1 job, timeout 600s, logs in ")
    assert (
        run.listed[1] == f"  marker 'arm_ci' (from {'CI_MARKER' if 'env' in how else '--marker'})"
    )
    assert [(it["path"], it["step"]) for it in run.results["left_out"]] == [
        ("test_b.py", "pre-scan")
    ]


def test_strict_markers_still_catch_a_misspelt_one(suite):
    suite.write({"test_a.py": MARKED, "test_b.py": MARKED.replace("arm_ci", "arm_cl")})
    suite.write({"test_c.py": "# @pytest.mark.arm_cl\n" + BOOTS})
    assert suite.run("-m", "arm_ci").statuses == {"test_a.py": "passed"}
    run = suite.configure(pytest="addopts = --strict-markers").run("-m", "arm_ci")
    assert run.statuses == {"test_a.py": "passed", "test_b.py": "error"}


def test_no_prescan_starts_every_file(suite):
    run = suite.write({"test_a.py": MARKED, "test_b.py": BOOTS}).run("-m", "arm_ci", "--no-prescan")
    assert (run.code, run.statuses["test_b.py"]) == (0, "empty")


@pytest.mark.parametrize(
    ("options", "env", "expected"),
    [
        (["a"], {}, ["a/test_one.py", "a/test_two.py"]),
        (["a/test_two.py::test_ok"], {}, ["a/test_two.py"]),
        (["--filter", "two,more"], {}, ["a/test_two.py", "b/test_one_more.py"]),
        (["--filter", "one", "--exclude", "b/"], {}, ["a/test_one.py"]),
        (
            ["--include-files", "test_one.py", "--include-files", "./a/test_two.py"],
            {},
            [*THREE][:2],
        ),
        (["a", "--include-files", "test_one_more.py,test_two.py"], {}, ["a/test_two.py"]),
        ([], {"TEST_FILTER_PATTERN": "one", "TEST_EXCLUDE_PATTERN": "more"}, ["a/test_one.py"]),
        ([], {"TEST_INCLUDE_FILES": "test_two.py", "CI_MARKER": ""}, ["a/test_two.py"]),
        (["--filter", "two"], {"TEST_FILTER_PATTERN": "one"}, ["a/test_two.py"]),
    ],
)
def test_narrowing(suite, options, env, expected):
    run = suite.write(THREE).run("list", *options, env=env)
    assert (run.code, run.listed) == (0, expected)


def test_node_ids_and_keywords_narrow_inside_a_file(suite):
    suite.write({"test_a.py": PASSING + FAILING + MARKED, "test_b.py": FAILING})
    assert [*suite.run("test_a.py::test_ok", "test_a.py::test_marked").outcomes] == [
        "test_ok",
        "test_marked",
    ]
    by_keyword = suite.run("-k", "ok")
    assert (by_keyword.code, by_keyword.statuses["test_b.py"]) == (0, "empty")
    assert suite.run("-m", "arm_ci", "test_a.py", "test_b.py::test_typo").code == 2


def test_the_skip_list_wins_over_every_selection(suite):
    suite.configure('[skip]\n"test_a.py" = "Fails [everywhere]"')
    suite.write({"test_a.py": MARKED, "test_b.py": PASSING})
    run = suite.run("test_a.py", "test_b.py")
    assert (run.code, [*run.statuses]) == (0, ["test_b.py"])
    assert "test_a.py: Fails [everywhere]" in run.out
    assert suite.run("-m", "arm_ci", "--include-files", "test_a.py").code == 5


def test_list_explains_itself_and_imports_nothing(suite):
    suite.write({"test_a.py": BOOTS + MARKED, "test_b.py": BOOTS})
    run = suite.run("list", "-m", "arm_ci", "--why")
    assert run.listed == ["test_a.py"] and "left out: test_b.py: pre-scan" in run.err
    listing = json.loads(suite.run("list", "-m", "arm_ci", "--format", "json").out)
    assert listing["files"] == [{"path": "test_a.py", "lane": None}]
    assert listing["left_out"][0]["path"] == "test_b.py"
    assert not suite.has("booted") and not suite.has(".run-tests")


@pytest.mark.parametrize(
    ("options", "step"),
    [
        (["-m", "slow"], "the pre-scan for 'slow' left none of 1 file"),
        (["--filter", "zzz"], "filter zzz (from --filter) left none"),
        (["-k", "zzz"], "pytest deselected 1 test"),
        (["empty"], "pytest finds no test file in empty"),
    ],
)
def test_an_empty_selection_is_exit_5_and_names_the_step(suite, options, step):
    run = suite.write({"test_a.py": PASSING, "empty/notes.txt": ""}).run(*options)
    assert run.code == 5 and step in run.out
    assert suite.run(*options, "--allow-empty").code == 0


def test_files_with_nothing_to_run_are_no_failure(suite):
    skipped = "import pytest\npytest.importorskip('absent')\n" + FAILING
    suite.write({"test_a.py": PASSING, "test_b.py": "", "test_c.py": skipped})
    run = suite.write({"gpu/conftest.py": skipped, "gpu/test_d.py": FAILING}).run()
    assert run.code == 0
    assert list(run.statuses.values()) == ["skipped", "passed", "empty", "skipped"]
    assert suite.run("test_c.py").code == 5


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["-m", "arm_cl"], "Did you mean 'arm_ci'?"),
        (["-m", "not slwo"], "Did you mean 'slow'?"),
        (["-m", "zzz"], "Known: 'slow', 'arm_ci'."),
        (["-m", "arm_ci and"], "at column 11"),
        (["-k", "a b"], "malformed expression"),
        (["--include-files", "test_b.py"], "Did you mean 'test_a.py'?"),
        (["test_b.py"], "no such file or folder: test_b.py"),
        (["--json", "test_a.py"], "over the source file"),
        (["--json", "."], "which is a folder"),
        (["--", "--log-file=."], "which is a folder"),
        (["nothing-like-it"], "Check the PATH arguments"),
        (["--json", "x", "--html", "x"], "two kinds of report"),
        (["--", "--run-timeout=3"], "put it before the --"),
        (["lsit"], "Did you mean 'list'?"),
        (["-q", "list"], "A command comes before its options"),
        (["--", "--no-such-option"], "unrecognized arguments: --no-such-option"),
        (["--retires", "2"], "Did you mean --retries?"),
        (["test_a.py", "--shw-capture=no"], "Did you mean --show-capture?"),
        (["--tb", "shrot"], "invalid choice: 'shrot'"),
        (["@missing.txt"], "cannot read the arguments in missing.txt"),
        (["-n", "many"], "take a number"),
        (["-f"], "it never ends"),
    ],
)
def test_a_typo_is_exit_2_and_nothing_runs(suite, options, said):
    run = suite.write({"test_a.py": BOOTS}).run(*options)
    assert run.code == 2 and said in run.err
    assert not suite.has("booted")


def test_a_broken_link_named_like_a_test_stops_the_run(suite):
    suite.write({"t/test_a.py": PASSING})
    (suite.root / "t/notes.txt").symlink_to("gone")
    assert suite.run().code == 0
    (suite.root / "t/test_b.py").symlink_to("gone.py")
    run = suite.run()
    assert run.code == 2 and "t/test_b.py" in run.err
    assert suite.configure('[skip]\n"t/test_b.py" = "generated"').run().code == 0


@pytest.mark.parametrize("victim", ["t/test_b.py", "t"])
def test_an_unreadable_file_or_folder_stops_the_run(suite, victim):
    suite.write({"test_a.py": MARKED, "t/test_b.py": PASSING})
    (suite.root / victim).chmod(0)
    run = suite.run("-m", "arm_ci", command=suite.unprivileged(COMMAND))
    (suite.root / victim).chmod(0o755)
    assert run.code == 2 and f"cannot read {victim}:" in run.err


def test_a_read_only_checkout(suite):
    suite.write({"test_a.py": PASSING}).root.chmod(0o555)
    run = suite.finish(suite.start(command=suite.unprivileged(COMMAND)))
    suite.root.chmod(0o755)
    assert run.code == 0 and "results go to" in run.out


@pytest.mark.parametrize(
    "conftest", ["import native_build", "import os; os.abort()", "import time; time.sleep(999)"]
)
def test_a_conftest_that_cannot_be_loaded_leaves_its_folder_listed_by_name(suite, conftest):
    suite.write({"gpu/conftest.py": conftest, "gpu/test_a.py": PASSING, "test_b.py": MARKED})
    suite.write({"gpu/deep/test_c.py": PASSING, "gpu/helper.py": ""})
    patience = ["--startup-timeout", "4" if "sleep" in conftest else "0"]
    run = suite.run("list", *patience)
    assert run.listed == ["gpu/deep/test_c.py", "gpu/test_a.py", "test_b.py"]
    assert "gpu/conftest.py could not be loaded" in run.err
    if "sleep" not in conftest:
        assert suite.run().statuses["gpu/test_a.py"] in ("error", "crashed")
        assert suite.run("-m", "arm_ci").code == 0


def test_a_broken_conftests_options_and_markers_do_not_stop_the_listing(suite):
    conftest = """
        import native_build
        def pytest_addoption(parser): parser.addoption("--platform")
        def pytest_configure(config): config.addinivalue_line("markers", "npu: needs one")
    """
    suite.configure('pytest-args = ["--platform", "a2"]')
    suite.write({"conftest.py": conftest, "test_a.py": PASSING})
    assert suite.run("list", "-m", "not npu").listed == ["test_a.py"]
    assert suite.run("list", "missing").code == 2


def test_a_broken_conftest_that_collects_other_files_is_never_green(suite):
    conftest = "import native_build\ndef pytest_collect_file(file_path, parent): ..."
    suite.write({"y/conftest.py": conftest, "y/case.yaml": "", "test_a.py": MARKED})
    assert suite.run("-m", "arm_ci").statuses == {"test_a.py": "passed", "y/conftest.py": "error"}


def test_a_hook_that_breaks_only_the_listing_is_never_green(suite):
    plugin = "def pytest_ignore_collect(collection_path): assert collection_path.suffix != '.yaml'"
    suite.write({"conftest.py": "pytest_plugins = ['cases']", "cases.py": plugin, "a.yaml": ""})
    run = suite.write({"test_a.py": PASSING}).run()
    assert (run.code, run.outcomes) == (1, {"test_ok": "passed"})
    assert "tests may be missing" in run.out


def test_a_marker_replaces_the_one_in_addopts_with_a_notice(suite):
    suite.configure(pytest="addopts = -m 'not arm_ci'").write({"test_a.py": MARKED + PASSING})
    assert [*suite.run().outcomes] == ["test_ok"]
    run = suite.run("-m", "arm_ci")
    assert [*run.outcomes] == ["test_marked"] and "replaces the -m 'not arm_ci'" in run.out
    assert len(suite.run("-m", "").outcomes) == 2


def test_selection_variables_do_not_reach_an_inner_run(suite):
    outer = f"""
        import subprocess, pytest
        @pytest.mark.arm_ci
        def test_outer(): assert subprocess.run([{COMMAND!r}, "inner"]).returncode == 0
    """
    suite.write({"test_outer.py": outer, "inner/test_in.py": PASSING})
    env = {"CI_MARKER": "arm_ci", "TEST_FILTER_PATTERN": "outer", "RUN_TESTS_DEVICES": "0"}
    assert suite.run(env=env).code == 0


def test_from_a_sub_folder_as_pytest_would(suite):
    suite.write(THREE)
    run = suite.run(cwd="a")
    assert [*run.statuses] == ["a/test_one.py", "a/test_two.py"] and "current folder" in run.out
    assert suite.configure('paths = ["b"]').run("list", cwd="a").listed == ["b/test_one_more.py"]


def test_odd_paths_in_a_c_locale(suite):
    names = ["dossier é/test_naïve one.py", "t[1]/test_a[2].py", "-t/test_b.py", "@t/test_c.py"]
    suite.write(dict.fromkeys(names, PASSING) | {"../elsewhere/test_d.py": PASSING})
    (suite.root / "linked").symlink_to("../elsewhere")
    run = suite.run("--junit-xml", "new/junit.xml", env={"LC_ALL": "C", "LANG": "C"})
    assert run.statuses == dict.fromkeys([*names, "linked/test_d.py"], "passed")


def test_a_file_name_that_is_not_utf8(suite):
    run = suite.write({os.fsdecode(b"test_\xe9.py"): PASSING}).run("--junit-xml", "junit.xml")
    assert (run.code, suite.junit()) == (0, {"test_ok": []})


def test_a_path_through_a_link_to_the_checkout_still_meets_the_skip_list(suite):
    suite.configure('[skip]\n"/test_a.py" = "no"').write(
        {"test_a.py": FAILING, "test_b.py": PASSING}
    )
    (suite.root.parent / "link").symlink_to(suite.root)
    assert suite.run(suite.root.parent / "link").statuses == {"test_b.py": "passed"}
