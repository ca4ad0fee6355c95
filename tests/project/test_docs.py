"""The docs say what the product does."""

import json
import re
import subprocess
import sys
import textwrap
from dataclasses import fields

import click
import pytest

from harness import REPOSITORY, needs
from testlanes import variables
from testlanes.cli.main import main
from testlanes.config.file import load_config
from testlanes.config.keys import KEYS
from testlanes.model.settings import Settings

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
}
REFERENCE = PAGES[REPOSITORY / "docs/reference.md"]
CONFIGS = {
    f"{path.parent.name}/{path.name}-{index}": block
    for path, text in PAGES.items()
    # tests/project/test_config_reference.py reads that page's examples.
    if path.name != "config.md"
    for index, block in enumerate(re.findall(r"```toml\n(.*?)```", text, re.DOTALL))
}
OPTIONS = {
    name: option
    for command in main.commands.values()
    for option in command.params
    if isinstance(option, click.Option)
    for name in option.opts
}
# Those of pytest, its plugins and a made-up conftest, which the examples pass on.
OF_PYTEST = {"--tb", "--cov", "--cov-report", "--platform"}


@pytest.mark.e2e
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_config_example_runs(suite, config):
    conftest = "def pytest_addoption(parser): parser.addoption('--device')"
    tests = "".join(
        f"@pytest.mark.{it}\ndef test_{it}(): pass\n" for it in ("sdma", "sdma_fault", "slow")
    )
    suite.write({"pyproject.toml": config, "conftest.py": conftest, "torch.py": ""})
    suite.write(
        {
            "examples/test_a.py": "import pytest\n" + tests,
            "tests/st/test_b.py": "",
            "source/test_c.py": "def test(): 0",
        }
    )
    suite.write({"tools/healthy": "#!/bin/sh"})
    (suite.root / "tools/healthy").chmod(0o755)
    assert load_config(None, suite.root).path.name == "pyproject.toml"
    assert suite.run("--devices", "0,1").code == 0


@pytest.mark.e2e
@needs("cc")
def test_the_example_suite(suite):
    example = REPOSITORY / "example"
    suite.write(
        {
            str(it.relative_to(example)): it.read_bytes()
            for it in [*example.rglob("*.py"), example / "pyproject.toml", example / "driver.c"]
        }
    )
    (suite.root / "pytest.ini").unlink()
    assert suite.run("check", "--collect").code == 0
    assert suite.run("--lane", "a2a3", "--devices", "0-3").code == 0
    outcomes = suite.run("--lane", "faults").outcomes
    assert list(outcomes.values()) == ["passed", "crashed", "timeout", "passed"]


def test_the_reference_has_exactly_the_real_options_and_variables():
    table = REFERENCE[REFERENCE.index("| Flag |") : REFERENCE.index("`--jobs` is 1 by default")]
    rows = [row.split("|") for row in table.splitlines()[2:] if row]
    assert {it for row in rows for it in re.findall(r"`(-[\w-]+)", row[1])} == set(OPTIONS)
    assert {it for row in rows for it in re.findall(r"`(\w+)`", row[2])} == {
        *variables.OWN,
        "NO_COLOR",
        "FORCE_COLOR",
    }


def test_keys_settings_and_flags_agree():
    # A config must not be able to wait for a terminal, so --pdb has no key.
    assert {it.name.replace("_", "-") for it in fields(Settings)} == {*KEYS, "pdb"}
    assert {
        it.name.replace("_", "-") for it in OPTIONS.values() if getattr(it, "is_setting", 0)
    } <= {*KEYS, "pdb"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_commands_use_real_options_and_links_lead_somewhere(page):
    commands = [it.split(" -- ")[0] for it in re.findall(r"\brun-tests ([^`'\n]*)", PAGES[page])]
    assert {it for command in commands for it in re.findall(r"(?<!\S)--\w[\w-]*", command)} <= {
        *OPTIONS,
        *OF_PYTEST,
        "--help",
    }
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        text = (page.parent / (target or page.name)).read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w\s-]", "", it).lower().replace(" ", "-")
            for it in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings


def test_the_readme_links_every_page():
    readme = PAGES[REPOSITORY / "README.md"]
    pages = [page.relative_to(REPOSITORY).as_posix() for page in PAGES if page.name != "README.md"]
    assert [page for page in pages if f"]({page})" not in readme] == []


@pytest.mark.e2e
def test_getting_started_shows_what_its_suite_gives(suite):
    page = PAGES[REPOSITORY / "docs/getting-started.md"]
    files = dict(re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", page))
    simulator = {"tests/test_sim.py": files.pop("tests/test_sim.py")}
    first = suite.write(files).run()
    marked = suite.write(simulator).run("-m", "gpu")
    totals = ("files:", "tests:", "rerun:")
    lines = [line for line in (*first.listed, *marked.listed) if line.startswith(totals)]
    assert len(lines) == 5 and [line for line in lines if f"    {line}\n" not in page] == []


@pytest.mark.e2e
def test_the_recipe_for_plain_coverage_measures_every_process(suite, start):
    pytest.importorskip("coverage", minversion="7.10")
    page = PAGES[REPOSITORY / "docs/coverage.md"].partition("## With plain")[2]
    config, commands = map(textwrap.dedent, re.findall(r"(?m)(?:^    .*\n)+", page))
    suite.write({"pyproject.toml": config, "mypackage/__init__.py": "def a():\n 1\ndef b():\n 2"})
    suite.write({f"test_{it}.py": f"import mypackage\ndef test(): mypackage.{it}()" for it in "ab"})
    run = suite.shell(commands.replace("-j 4", f"-j 2 {start}"))
    assert re.search(r"TOTAL +4 +0 +100%", run.out) and "Warning" not in run.text


def test_each_popular_plugin_has_a_row():
    group = re.search(
        r"(?s)popular-plugins = \[(.*?)\n\]", (REPOSITORY / "pyproject.toml").read_text()
    )
    named = set(re.findall(r'"([\w-]+)"', group[1])) - {"test"}
    assert len(named) > 50
    assert named <= set(
        re.findall(r"[\w-]+", PAGES[REPOSITORY / "docs/reference/plugins.md"].lower())
    )


def test_the_map_of_the_source_leads_to_real_files():
    page = "".join(PAGES[REPOSITORY / f"docs/{it}.md"] for it in ("how-it-works", "contributing"))
    names = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    places = REPOSITORY, REPOSITORY / "src/testlanes"
    assert names and [it for it in names if not any((at / it).exists() for at in places)] == []


def test_the_schema_is_current():
    def comparable(pairs):
        # How a docstring is indented depends on the versions of Python and msgspec, and
        # msgspec 0.19 leaves out a default of {}.
        return {k: v for k, v in pairs if k != "description" and (k, v) != ("default", {})}

    def types(text):
        return json.loads(text, object_pairs_hook=comparable)

    printed = subprocess.check_output([sys.executable, REPOSITORY / "tools/schema.py"])
    assert types(printed) == types((REPOSITORY / "docs/results.schema.json").read_text())
