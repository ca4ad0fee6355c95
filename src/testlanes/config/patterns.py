"""gitignore-style patterns, for paths relative to the config file."""

from collections.abc import Sequence


class Patterns:
    def __init__(self, lines: Sequence[str]) -> None:
        # Imported here so that a run with no patterns does not pay for it.
        from pathspec import GitIgnoreSpec

        self.lines = tuple(lines)
        anchored = [line[1:] if line.startswith("./") else line for line in lines]
        self._spec = GitIgnoreSpec.from_lines(anchored)

    def match(self, path: str) -> bool:
        # A plain path matches itself, even if its name has brackets.
        return path in self.lines or self._spec.match_file(path)

    def idle_lines(self, paths: Sequence[str]) -> list[str]:
        """The patterns that match none of the paths."""
        each = {line: Patterns([line.removeprefix("!")]) for line in self.lines}
        return [line for line, pattern in each.items() if not any(map(pattern.match, paths))]
