"""How the runner's own Python was started, so that test processes start the same way."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

# One word of Python's command line: switches, and then perhaps an option that takes a value.
_WORD = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([WXcm])(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Interpreter:
    flags: tuple[str, ...] = ()
    cwd_is_on_path: bool = False

    @classmethod
    def of_this_process(cls) -> "Interpreter":
        # `python -m testlanes` puts the current folder on the path, as `python -m pytest` does.
        is_module = getattr(sys.modules["__main__"].__spec__, "name", None) == "testlanes.__main__"
        is_safe = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
        return cls(flags_in(sys.orig_argv[1:]), cwd_is_on_path=is_module and not is_safe)

    def child_command(self, cwd: str) -> list[str]:
        # With -c, `__main__` has no file for multiprocessing to run again. The '' that -c puts on
        # the path goes, since `pytest` has none.
        first = [cwd] if self.cwd_is_on_path else []
        code = (
            f"import sys; sys.path[:] = {first!a} + [*filter(None, sys.path)]; "
            "from testlanes.commands.in_pytest import main; main()"
        )
        return [sys.executable, *self.flags, "-c", code]

    def pytest_command(self) -> list[str]:
        if self.flags or self.cwd_is_on_path:
            return ["python", *self.flags, "-m", "pytest"]
        return ["pytest"]


def flags_in(command_line: Sequence[str]) -> tuple[str, ...]:
    """Those before the script or module. `sys.flags` lacks some, and adds the variables'."""
    flags: list[str] = []
    words = iter(command_line)
    for word in words:
        if word == "--check-hash-based-pycs":
            flags += [word, next(words)]
            continue
        if not (match := _WORD.fullmatch(word)):
            break
        switches, option, value = match.groups()
        # -i would wait at a prompt, and -x concerns the script.
        flags += [f"-{switch}" for switch in switches if switch not in "ix"]
        if option in ("c", "m"):
            break
        if option:
            flags += [f"-{option}", value or next(words)]
    return tuple(flags)
