"""A run as one web page that needs no other file and no network.

The page carries the run as JSON, and the scripts in `page/` draw only the part that is in view.
"""

import base64
import hashlib
import json
from collections.abc import Callable
from html import escape
from importlib import resources
from string import Template

from testlanes.model.errors import SIGNAL_BASE, ExitCode
from testlanes.model.exit_code import all_problems
from testlanes.model.results import RunResult
from testlanes.model.wording import duration_text
from testlanes.report.page_data import run_data
from testlanes.report.page_limits import clipped
from testlanes.report.page_totals import totals_text

_SCRIPTS = (
    "dom",
    "run",
    "address",
    "details",
    "summary",
    "failures",
    "timeline",
    "search",
    "table",
    "main",
)
_VERDICTS: dict[int, str] = {
    ExitCode.OK: "Passed",
    ExitCode.USAGE: "Nothing ran",
    ExitCode.INTERNAL: "Runner error",
    ExitCode.EMPTY: "No tests selected",
}


def render_html(run: RunResult, read_log: Callable[[str], str]) -> str:
    """Returns the page. `read_log` gives the text of an attempt's log, or "" if it is gone."""
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    data = json.dumps(run_data(run, read_log), ensure_ascii=False, separators=(",", ":"))
    verdict, tone = _verdict(run)
    return Template(_asset("page.html")).substitute(
        verdict=verdict,
        tone=tone,
        totals=escape(f"{totals_text(run)}, {duration_text(run.duration)}"),
        alerts=_alerts(run),
        style=style,
        style_hash=_policy_hash(style),
        script=script,
        script_hash=_policy_hash(script),
        # With no "<" in it, nothing in the data can end its element or open a comment.
        data=data.replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (resources.files("testlanes.report") / "page" / name).read_text(encoding="utf-8")


def _policy_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _verdict(run: RunResult) -> tuple[str, str]:
    """Returns the page's heading, and the CSS class that colours it."""
    if run.accepted_gaps and run.exit_code == ExitCode.OK:
        return "Incomplete", "flaky"
    word = "Interrupted" if run.exit_code > SIGNAL_BASE else _VERDICTS.get(run.exit_code, "Failed")
    if run.shard and run.shard.total > 1:
        word += f" (shard {run.shard.index} of {run.shard.total})"
    return word, "failed" if run.exit_code else "passed"


def _alerts(run: RunResult) -> str:
    """Returns the run's gaps and problems as markup, so that they show if scripts are blocked."""
    alerts = [("flaky", f"This is a part of the run: {gap}") for gap in run.accepted_gaps]
    alerts += [("failed", problem.message) for problem in all_problems(run)]
    return "".join(
        f'<p class="problem {tone}">{escape(clipped(text))}</p>' for tone, text in alerts
    )
