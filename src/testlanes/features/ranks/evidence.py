"""Follows the journals and logs of a wrapper's ranks, and notices when some wait in vain."""

import contextlib
import json
import os
import random
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from testlanes.child.protocol import (
    IDENTITY,
    RANK_PREFIX,
    TERMINATED,
    UNFINISHED,
    Request,
    log_of_rank,
)
from testlanes.execute.facts.evidence import Evidence, StuckRanks, text_of
from testlanes.execute.facts.journal import Journal
from testlanes.features.ranks.identity import outside_values
from testlanes.features.ranks.joint_journal import failure_of, fold, ranks_named, sections
from testlanes.model.results import Fault, Status

# A rank may start this many times `grace` after another has collected.
_GRACES_TO_APPEAR = 3


@dataclass
class _Rank:
    evidence: Evidence
    pid: int
    size: int
    # None if the rank is not in our tree, as on another machine, or had gone before we looked.
    process: psutil.Process | None = None

    @property
    def has_ended(self) -> bool:
        return self.evidence.journal.exit_code is not None

    def file(self, name: str) -> str:
        return os.path.join(self.evidence.folder, name)


def environment(outer: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to add to `outer`, the environment in which a wrapper starts."""
    # All ranks get one seed, so that a set has the same order in each.
    seed = outer.get("PYTHONHASHSEED") or "random"
    if seed == "random":
        seed = str(random.randrange(1, 2**32))
    return outside_values(outer) | {"PYTHONHASHSEED": seed}


class WrappedEvidence(Evidence):
    """A wrapper's evidence: the log is its output, and the journal is that of all its ranks."""

    def __init__(self, request: Request, journal: Journal) -> None:
        super().__init__(request, journal)
        self._request = request
        self._wrapper = os.path.basename(request.wrapper[0])
        self._ranks: dict[int, _Rank] = {}
        self._size = 1
        # The ranks that were seen to die first.
        self._dead: list[int] = []

    def close(self) -> None:
        super().close()
        for rank in self._ranks.values():
            rank.evidence.close()

    @property
    def can_dump_stacks(self) -> bool:
        return any(rank.evidence.can_dump_stacks for rank in self._ranks.values())

    @property
    def rank_logs(self) -> tuple[str, ...]:
        if self._size == 1:
            return ()
        return tuple(rank.evidence.log for rank in self._ranks.values())

    @property
    def parts(self) -> list[Evidence]:
        return [rank.evidence for rank in self._ranks.values()]

    def pytest_pids(self, pid: int) -> list[int]:
        return [rank.pid for rank in self._ranks.values() if rank.evidence.can_dump_stacks]

    def read_journal(self) -> None:
        self._find_ranks()
        for rank in self._ranks.values():
            rank.evidence.read_journal()
        self._fold()

    def cap_floods(self) -> None:
        super().cap_floods()
        for rank in self._ranks.values():
            rank.evidence.cap_floods()

    def new_output(self) -> str:
        texts = [super().new_output()]
        for number, rank in self._ranks.items():
            label = f"rank {number}: " if self._size > 1 else ""
            texts += (label + line for line in rank.evidence.new_output().splitlines(True))
        return "".join(texts)

    def stacks(self, whole: bool = False) -> str:
        return self._text_by_rank(lambda it: it.stacks(whole))

    def captured(self) -> str:
        return self._text_by_rank(Evidence.captured)

    def log_tail(self) -> str:
        texts = [self._text_by_rank(Evidence.log_tail)]
        if output := text_of(self.log).strip():
            texts.append(f"=== {self._wrapper} ===\n{output}")
        return "\n\n".join(filter(None, texts))

    def finish_log(self, postscript: str) -> None:
        for rank in self._ranks.values():
            rank.evidence.finish_log("")
            if self._size == 1:
                with self._writing_logs():
                    with open(rank.evidence.log, "rb") as part, open(self.log, "ab") as log:
                        shutil.copyfileobj(part, log)
                    os.remove(rank.evidence.log)
        super().finish_log(postscript)

    def stuck_ranks(self, tree: Callable[[], list[psutil.Process]]) -> StuckRanks | None:
        if self._size == 1:
            return None
        self._note_deaths(tree)
        if self._dead:
            return StuckRanks(self._death_fault())
        if missing := self._missing():
            if not any(rank.evidence.journal.awaits_ranks for rank in self._ranks.values()):
                return None
            return StuckRanks(self._absence_fault(missing), _GRACES_TO_APPEAR)
        return self._parting_by_journals()

    def final_fault(self, returncode: int | None) -> Fault | None:
        if not self._ranks:
            message = f"{self._wrapper} exited with code {returncode}, and never started pytest"
            return Fault(status=Status.ERROR, message=message, detail=self.log_tail())
        if missing := self._missing():
            return replace(self._absence_fault(missing), detail=self.log_tail())
        lost = [number for number, rank in self._ranks.items() if not rank.has_ended]
        if lost and self._size > 1:
            fatal = [it for it in lost if self._fatal_error(it)]
            self._dead = fatal or self._dead or self._first_to_die(lost)
            self._fold()
            # Only the launcher's output tells of an MPI_Abort.
            return replace(self._death_fault(), detail="" if fatal else self.log_tail() + "\n\n")
        return None

    def wrappers_fault(self, returncode: int | None) -> Fault | None:
        if self.journal.exit_code is None:
            return None
        if returncode:
            message = f"{self._wrapper} exited with code {returncode}, after pytest had ended"
            detail = "\n\n".join(filter(None, [text_of(self.log).strip(), self.stacks()]))
            return Fault(status=Status.ERROR, message=message, detail=detail)
        # A wrapper may keep a crash at exit to itself, as gdb does.
        if cut_short := [n for n, it in self._ranks.items() if os.path.exists(it.file(UNFINISHED))]:
            who = ranks_named(cut_short) if self._size > 1 else "the process"
            message = (
                f"{who} did not reach the end of its exit, though {self._wrapper} exited with code "
                "0. If the suite leaves by os._exit on purpose, pass --skip-shutdown"
            )
            detail = self.stacks() or self.log_tail()
            return Fault(status=Status.CRASHED, message=message, detail=detail)
        return None

    def _find_ranks(self) -> None:
        for path in Path(self.folder).glob(f"{RANK_PREFIX}*/{IDENTITY}"):
            number = int(path.parent.name.removeprefix(RANK_PREFIX))
            if number in self._ranks:
                continue
            own = replace(self._request, folder=str(path.parent), log=log_of_rank(self.log, number))
            evidence = Evidence(own, self.journal.next_unit(), is_new=False)
            rank = _Rank(evidence, **json.loads(path.read_bytes()))
            self._ranks = dict(sorted({**self._ranks, number: rank}.items()))
            self._size = max(self._size, rank.size, number + 1)
            # A test that was complete without this rank no longer is.
            self.journal.results.clear()

    def _fold(self) -> None:
        ranks = self._ranks
        journals = {
            n: ranks[n].evidence.journal if n in ranks else Journal() for n in range(self._size)
        }
        fold(self.journal, journals, self._dead)

    def _text_by_rank(self, text: Callable[[Evidence], str]) -> str:
        texts = {number: text(rank.evidence) for number, rank in self._ranks.items()}
        return sections(texts) if self._size > 1 else "".join(texts.values())

    def _missing(self) -> list[int]:
        return [number for number in range(self._size) if number not in self._ranks]

    def _note_deaths(self, tree: Callable[[], list[psutil.Process]]) -> None:
        if any(rank.process is None for rank in self._ranks.values()):
            members = {member.pid: member for member in tree()}
            for rank in self._ranks.values():
                rank.process = rank.process or members.get(rank.pid)
        gone = [n for n, rank in self._ranks.items() if rank.process and _is_gone(rank.process)]
        if gone and not self._dead:
            # A rank may have written its end record just before it exited.
            self.read_journal()
            lost = [number for number in gone if not self._ranks[number].has_ended]
            self._dead = self._first_to_die(lost)
            self._fold()

    def _first_to_die(self, lost: list[int]) -> list[int]:
        """Returns the ranks that died without a SIGTERM, or else the first to get one."""
        # A launcher ends the other ranks with SIGTERM, at which each writes its stacks to a file.
        files = {number: self._ranks[number].file(TERMINATED) for number in lost}
        if not_terminated := [number for number, file in files.items() if not text_of(file)]:
            return not_terminated
        return sorted(lost, key=lambda number: os.stat(files[number]).st_mtime_ns)[:1]

    def _parting_by_journals(self) -> StuckRanks | None:
        journals = {number: rank.evidence.journal for number, rank in self._ranks.items()}
        if (error := self.journal.collection_error) and self.journal.collection is None:
            return StuckRanks(replace(error, detail=error.detail + "\n\n"))
        if running := self.journal.running:
            key = running.key
            failed = [
                number
                for number, journal in journals.items()
                if failure_of(journal, key) or (key in journal.open and journal.open[key].aborted)
            ]
            waiting = [n for n, it in journals.items() if n not in failed and key not in it.results]
            if failed and waiting:
                others = f"{ranks_named(waiting)} did not finish the test"
                message = f"{ranks_named(failed)} failed, and {others}"
                return StuckRanks(Fault(status=Status.FAILED, message=message))
        ended = [number for number, rank in self._ranks.items() if rank.has_ended]
        is_early = self.journal.collection is None or running
        if ended and is_early and len(ended) < self._size:
            message = f"pytest ended on {ranks_named(ended)}, while the others went on"
            detail = self.log_tail() + "\n\n"
            return StuckRanks(Fault(status=Status.ERROR, message=message, detail=detail))
        return None

    def _fatal_error(self, number: int) -> str:
        match = re.search(r"Fatal Python error: (.*)", self._ranks[number].evidence.stacks())
        return match[1] if match else ""

    def _death_fault(self) -> Fault:
        message = f"{ranks_named(self._dead)} died"
        if cause := next(filter(None, map(self._fatal_error, self._dead)), ""):
            message += f": {cause}"
        return Fault(status=Status.CRASHED, message=message)

    def _absence_fault(self, missing: list[int]) -> Fault:
        message = f"{self._wrapper} never started {ranks_named(missing)} of {self._size}"
        return Fault(status=Status.ERROR, message=message)


def _is_gone(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True
