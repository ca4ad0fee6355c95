"""The environment variables that must be the same to resume: all but those known not to matter."""

import fnmatch
import functools
import re
from collections.abc import Sequence

from testlanes import variables
from testlanes.model.digests import digest
from testlanes.store.states import States

# Variables that name the job, the machine or the terminal, and differ from one start to the next.
_FREE_TO_DIFFER = (
    # Schedulers and containers.
    *("SLURM*", "SRUN_*", "SBATCH_*", "PMI_*", "PMIX_*", "PBS_*", "LSB_*", "LSF_*", "LS_*"),
    *("SGE_*", "JOB_*", "FLUX_*", "_CONDOR_*", "AWS_BATCH_*", "ECS_*", "KUBERNETES_*", "POD_*"),
    *("*_SERVICE_HOST", "*_SERVICE_PORT*", "*_PORT_*_TCP*", "*_PORT_*_UDP*", "NODE_NAME"),
    *("HOST", "HOSTNAME", "COMPUTERNAME", "INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_*"),
    # CI systems.
    *("GITHUB_*", "ACTIONS_*", "RUNNER_*", "CI_*", "GITLAB_*", "BUILDKITE*", "CIRCLE_*"),
    *("JENKINS_*", "HUDSON_*", "BUILD_ID", "BUILD_NUMBER", "BUILD_TAG", "BUILD_URL", "RUN_*_URL"),
    *("BUILD_DISPLAY_NAME", "BUILD_BUILD*", "EXECUTOR_NUMBER", "NODE_LABELS", "STAGE_NAME"),
    *("WORKSPACE", "WORKSPACE_TMP", "AGENT_*", "SYSTEM_JOB*", "SYSTEM_STAGE*", "TEAMCITY_*"),
    # Shells and make.
    *("_", "PWD", "OLDPWD", "SHLVL", "PS[1-4]", "PROMPT*", "HIST*", "MAKEFLAGS", "MAKELEVEL"),
    *("MFLAGS", "MAKE_TERM*", "TMPDIR", "TEMP", "TMP", "SUDO_*", "DIRENV_*", "__MISE_*"),
    # Terminals and logins.
    *("TERM", "TERM_*", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TMUX*"),
    *("STY", "WINDOW", "WINDOWID", "SSH_*", "GPG_TTY"),
    *("XDG_SESSION_*", "XDG_RUNTIME_DIR", "DBUS_*"),
    *("VSCODE_*", "ITERM_*", "KITTY_*", "WEZTERM_*", "GNOME_TERMINAL_*", "KONSOLE_*", "WT_*"),
    # What a run or a pytest above this one has set.
    *("RUN_TESTS_*", "PYTEST_CURRENT_TEST", "PYTEST_XDIST_*"),
)
# Only the length of these lists counts: a job may get other devices, but a test can count them.
_DEVICE_LISTS = ("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


def digests_of_variables(root: str, also_ignored: Sequence[str]) -> dict[str, str]:
    ignored, device_lists = _any_of(*_FREE_TO_DIFFER, *also_ignored), _any_of(*_DEVICE_LISTS)
    without_places = States(root, {}).without_places
    return {
        name: digest(_device_count(value) if device_lists.match(name) else without_places(value))
        for name, value in variables.inherited().items()
        if not ignored.match(name)
    }


def _device_count(listed: str) -> int:
    return sum(device.strip() not in ("", "-1", "none", "void") for device in listed.split(","))


@functools.cache
def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))
