"""`.run-tests/changed/`: for each file that was green, what it ran with and what it used."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from testlanes.model.digests import digest
from testlanes.model.plan import Job
from testlanes.store.files import load_state, save_state, write_atomically
from testlanes.store.runs import STORE

# Raise this number when the rules change. Records of any other format are ignored.
_FORMAT = 2
# Each input's state, by its key.
Inputs = dict[str, str]


class Damaged(Exception):
    """A record or a set of inputs cannot be read, or does not match its checksum."""


@dataclass(frozen=True, kw_only=True)
class Record:
    format: int = _FORMAT
    tests: int
    cache_key: dict[str, str]
    # The names of the file's sets of inputs. Files that use the same libraries share a set.
    sets: tuple[str, ...]
    # If native code was loaded: the name of the set of all checkout files that it may have read.
    checkout: str = ""
    reason_not_to_cache: str = ""


class Records:
    """The stored records. Each record and set is a file, so that shards' folders can be joined."""

    def __init__(self, root: str) -> None:
        self._folder = Path(root, STORE, "changed")
        self.inputs = functools.cache(self._load_inputs)
        self._written: set[str] = set()

    def of(self, job: Job) -> Record | None:
        """Returns the job's record, if there is one of the current format. Raises `Damaged`."""
        path = self._path(job)
        record = _load_record(path) if path.exists() else None
        return record if record and record.format == _FORMAT else None

    def keep(self, job: Job, record: Record | None) -> None:
        if record is None:
            self._path(job).unlink(missing_ok=True)
        else:
            fields = msgspec.to_builtins(record)
            write_atomically(self._path(job), [json.dumps([digest(json.dumps(fields)), fields])])

    def keep_set(self, inputs: Inputs) -> str:
        """Saves a set of inputs, and returns its name, which is its digest."""
        text = json.dumps(inputs, sort_keys=True)
        name = digest(text.encode())
        if name not in self._written:
            self._written.add(name)
            write_atomically(self._folder / f"{name}.set", [text])
        return name

    def keys_of_all(self) -> set[str]:
        """Returns the key of every input and output that any record has."""
        keys: set[str] = set()
        for name in {name for record in self._all() for name in record.sets}:
            with contextlib.suppress(Damaged):
                keys.update(self.inputs(name))
        return keys

    def reports(self) -> list[str]:
        """Returns the files that runs have written their reports to."""
        return load_state(self._folder / "reports", list[str]) or []

    def note_reports(self, names: Iterable[str]) -> None:
        known = self.reports()
        if self._folder.exists() and (new := sorted(set(names).difference(known))):
            save_state(self._folder / "reports", [*known, *new])

    def drop_unused_sets(self) -> None:
        used = self._written.union(*({*record.sets, record.checkout} for record in self._all()))
        for path in self._folder.glob("*.set"):
            if path.stem not in used:
                path.unlink(missing_ok=True)

    def _all(self) -> Iterator[Record]:
        for path in self._folder.glob("*.record"):
            with contextlib.suppress(Damaged):
                if (record := _load_record(path)).format == _FORMAT:
                    yield record

    def _path(self, job: Job) -> Path:
        return self._folder / f"{digest([job.lane, job.path])}.record"

    def _load_inputs(self, name: str) -> Inputs:
        with contextlib.suppress(OSError):
            if digest(data := (self._folder / f"{name}.set").read_bytes()) == name:
                return dict(json.loads(data))
        raise Damaged


def _load_record(path: Path) -> Record:
    errors = OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError
    with contextlib.suppress(*errors):
        checksum, fields = json.loads(path.read_bytes())
        if checksum == digest(json.dumps(fields)):
            return msgspec.convert(fields, Record)
    raise Damaged
