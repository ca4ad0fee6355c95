"""What each vendor's tool says of its devices, in the formats that it documents."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from testlanes.model import variables
from testlanes.model.control import CommandResult, RunCommand

_MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Card:
    """A GPU, a MIG instance or an NPU's chip. `index` is what the vendor's variable takes."""

    index: str
    uuid: str = ""
    model: str = ""
    memory: int = 0
    # How the tool itself names it.
    address: tuple[str, ...] = ()
    # For a MIG instance, the GPU that it is a part of.
    parent: "Card | None" = None


@dataclass(frozen=True)
class Usage:
    """Bytes in use: on each card, by its index; and by each process, on each card."""

    cards: dict[str, int] = field(default_factory=dict)
    processes: dict[tuple[int, str], int] = field(default_factory=dict)


class ToolFailed(Exception):
    """Its text is the command, and what it printed."""


@dataclass(frozen=True)
class Vendor:
    tool: str
    # Those that its runtime obeys, the one that wins first.
    variables: tuple[str, ...]
    # The one to lease through, if the caller has set none.
    variable: str
    cards: Callable[[RunCommand], list[Card]]
    usage: Callable[[RunCommand, list[Card]], Usage]

    @property
    def is_installed(self) -> bool:
        return shutil.which(self.tool) is not None


def _require(cards: list[Card], result: CommandResult) -> list[Card]:
    if result.failure or not cards:
        raise ToolFailed(str(result))
    return cards


def _output(run: RunCommand, *command: str) -> str:
    result = run(command)
    return "" if result.failure else result.output


def _rows(text: str, columns: int) -> list[list[str]]:
    rows = [[*map(str.strip, line.split(",")), *[""] * columns] for line in text.splitlines()]
    return [row[:columns] for row in rows if row[0].isdecimal()]


def _mebibytes(value: object) -> int:
    """0 for `[N/A]` and its kin."""
    number = re.match(r"\d+", str(value.get("value") if isinstance(value, dict) else value))
    return int(number[0]) * _MIB if number else 0


_CSV = "--format=csv,noheader,nounits"


def _nvidia_cards(run: RunCommand) -> list[Card]:
    result = run(("nvidia-smi", "--query-gpu=index,uuid,memory.total,name", _CSV))
    gpus = [
        Card(index=index, uuid="" if "[" in uuid else uuid, memory=_mebibytes(total), model=model)
        for index, uuid, total, model in _rows(result.output, 4)
    ]
    cards, parent = _require(gpus, result)[:], None
    for line in _output(run, "nvidia-smi", "-L").splitlines():
        if gpu := re.match(r"GPU (\d+):", line):
            parent = next((card for card in gpus if card.index == gpu[1]), None)
        elif parent and (mig := re.match(r"\s+MIG (\S+)\s.*\(UUID: (MIG-[^)]+)\)", line)):
            cards.append(Card(index=mig[2], uuid=mig[2], memory=_mig_memory(mig[1]), parent=parent))
    return cards


def _mig_memory(profile: str) -> int:
    """`1g.10gb` has a little under 10 GiB. Those like `1c.3g.20gb` share theirs with others."""
    match = re.match(r"\d+g\.(\d+)gb", profile)
    return int(match[1]) * 10**9 if match else 0


def _nvidia_usage(run: RunCommand, cards: list[Card]) -> Usage:
    used = _rows(_output(run, "nvidia-smi", "--query-gpu=index,memory.used", _CSV), 2)
    apps = _output(run, "nvidia-smi", "--query-compute-apps=pid,gpu_uuid,used_memory", _CSV)
    return Usage(
        {index: _mebibytes(size) for index, size in used if size[:1].isdecimal()},
        {(int(pid), uuid): _mebibytes(size) for pid, uuid, size in _rows(apps, 3)},
    )


def _amd_entries(text: str) -> list[dict[str, Any]]:
    """A list until ROCm 6, and from 7 for some commands a list under `gpu_data`."""
    # Warnings may stand before it and after it.
    start = re.search(r"(?m)^[\[{]", text)
    try:
        data = json.JSONDecoder().raw_decode(text, start.start() if start else 0)[0]
    except ValueError:
        return []
    entries = data.get("gpu_data", [data]) if isinstance(data, dict) else data
    is_list = isinstance(entries, list)
    return [it for it in entries if isinstance(it, dict) and "gpu" in it] if is_list else []


def _amd_memory(run: RunCommand, kind: str) -> dict[str, int]:
    entries = _amd_entries(_output(run, "amd-smi", "metric", "--mem-usage", "--json"))
    known = [entry for entry in entries if isinstance(entry.get("mem_usage"), dict)]
    return {str(entry["gpu"]): _mebibytes(entry["mem_usage"].get(kind)) for entry in known}


def _amd_cards(run: RunCommand) -> list[Card]:
    # -e, from ROCm 6.4, adds the runtime's own numbers, which need not be the tool's.
    result = run(("amd-smi", "list", "-e", "--json"))
    if result.failure:
        result = run(("amd-smi", "list", "--json"))
    totals, cards = _amd_memory(run, "total_vram"), []
    for entry in _amd_entries(result.output):
        known = {name: str(value) for name, value in entry.items() if "N/A" not in str(value)}
        gpu, uuid = known["gpu"], known.get("hip_uuid") or known.get("uuid", "")
        index = known.get("hip_id", gpu)
        cards.append(Card(index=index, uuid=uuid, memory=totals.get(gpu, 0), address=(gpu,)))
    return _told_apart(_require(cards, result))


def _told_apart(cards: list[Card]) -> list[Card]:
    """The partitions of one AMD card may share its UUID."""
    counts = Counter(card.uuid for card in cards)
    return [replace(card, uuid="") if counts[card.uuid] > 1 else card for card in cards]


def _amd_usage(run: RunCommand, cards: list[Card]) -> Usage:
    used = _amd_memory(run, "used_vram")
    return Usage({card.index: used[card.address[0]] for card in cards if card.address[0] in used})


def _rocm_values(run: RunCommand, label: str, *options: str) -> dict[str, str]:
    pattern = rf"GPU\[(\d+)\]\s*: {re.escape(label)}: (?:0x)?([0-9a-f]+)"
    return dict(re.findall(pattern, _output(run, "rocm-smi", *options)))


def _rocm_cards(run: RunCommand) -> list[Card]:
    result = run(("rocm-smi", "--showid"))
    indexes = dict.fromkeys(re.findall(r"GPU\[(\d+)\]", result.output))
    ids = _rocm_values(run, "Unique ID", "--showuniqueid")
    totals = _rocm_values(run, "VRAM Total Memory (B)", "--showmeminfo", "vram")
    cards = [
        Card(
            index=it, uuid=f"GPU-{ids[it]:0>16}" if it in ids else "", memory=int(totals.get(it, 0))
        )
        for it in indexes
    ]
    return _told_apart(_require(cards, result))


def _rocm_usage(run: RunCommand, cards: list[Card]) -> Usage:
    used = _rocm_values(run, "VRAM Total Used Memory (B)", "--showmeminfo", "vram")
    return Usage({index: int(size) for index, size in used.items()})


def _ascend_memory(run: RunCommand, address: tuple[str, ...]) -> tuple[int, int]:
    """What it holds, and what is used, which the tool gives in whole percent."""
    text = _output(run, "npu-smi", "info", "-t", "usages", "-i", address[0], "-c", address[1])
    for kind in ("HBM", "DDR", "Memory"):
        total = re.search(rf"{kind} Capacity\(MB\)\s*: ([1-9]\d*)", text)
        if total and (rate := re.search(rf"{kind} Usage Rate\(%\)\s*: (\d+)", text)):
            return _mebibytes(total[1]), _mebibytes(total[1]) * int(rate[1]) // 100
    return 0, 0


def _ascend_cards(run: RunCommand) -> list[Card]:
    result = run(("npu-smi", "info", "-m"))
    # A board's id, a chip's id on it, and the chip's logical id, which a controller chip lacks.
    rows = re.findall(r"(?m)^\s*(\d+)\s+(\d+)\s+(\d+)\s", result.output)
    cards = [
        Card(
            index=logical,
            uuid=f"ascend-{board}-{chip}",
            memory=_ascend_memory(run, (board, chip))[0],
            address=(board, chip),
        )
        for board, chip, logical in rows
    ]
    return _require(cards, result)


def _ascend_usage(run: RunCommand, cards: list[Card]) -> Usage:
    known = [card for card in cards if card.memory]
    return Usage({card.index: _ascend_memory(run, card.address)[1] for card in known})


_OF_AMD = (variables.HIP, variables.CUDA, variables.ROCR)
NVIDIA = Vendor("nvidia-smi", (variables.CUDA,), variables.CUDA, _nvidia_cards, _nvidia_usage)
ASCEND = Vendor("npu-smi", (variables.ASCEND,), variables.ASCEND, _ascend_cards, _ascend_usage)
VENDORS = (
    NVIDIA,
    Vendor("amd-smi", _OF_AMD, variables.ROCR, _amd_cards, _amd_usage),
    Vendor("rocm-smi", _OF_AMD, variables.ROCR, _rocm_cards, _rocm_usage),
    ASCEND,
)
