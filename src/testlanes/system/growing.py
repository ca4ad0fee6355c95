"""Reads a file that another process appends to."""

import io


class GrowingFile(io.FileIO):
    def news(self, size: int = -1) -> bytes:
        """What it has gained since the last call."""
        # Wine 8's C runtime remembers an end of file until the next seek.
        self.seek(0, io.SEEK_CUR)
        return self.read(size) or b""
