"""What each vendor's tool says of its devices, in the formats that it documents."""

import functools
import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from testlanes import variables
from testlanes.model.control import CommandResult, RunCommand

_MIB = 2**20
_LARGEST_CARVE_OUT = 2 * 2**30


@dataclass(frozen=True, kw_only=True)
class Card:
    """A GPU, a MIG instance or an NPU's chip. `index` is what the vendor's variable takes."""

    index: str
    uuid: str = ""
    model: str = ""
    memory: int = 0
    # How the vendor's tool itself names the card.
    address: tuple[str, ...] = ()
    # An AMD card has "gtt" here if its kernels use the system's memory.
    memory_pool: str = "vram"
    # The GPU that a MIG instance is a part of.
    parent: "Card | None" = None


@dataclass(frozen=True)
class Usage:
    """The bytes in use: by a card's index, and by a process's pid and its card's UUID."""

    cards: dict[str, int] = field(default_factory=dict)
    processes: dict[tuple[int, str], int] = field(default_factory=dict)


class ToolFailed(Exception):
    """A vendor's tool failed or listed no card. The message has its command and output."""


@dataclass(frozen=True)
class Vendor:
    tool: str
    # The variables that the vendor's runtime obeys, the one that wins first.
    variables: tuple[str, ...]
    # The variable to lease through, if the user has set none.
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
    """Converts a tool's number of MiB to bytes. `[N/A]` and the like give 0."""
    number = re.match(r"\d+", str(value.get("value") if isinstance(value, dict) else value))
    return int(number[0]) * _MIB if number else 0


_CSV = "--format=csv,noheader,nounits"
_SHORT_PROFILES = {"1g.18gb": 16 * 2**30}


def _nvidia_cards(run: RunCommand) -> list[Card]:
    result = run(("nvidia-smi", "--query-gpu=index,uuid,memory.total,name", _CSV))
    gpus = [
        Card(index=index, uuid="" if "[" in uuid else uuid, memory=_mebibytes(total), model=model)
        for index, uuid, total, model in _rows(result.output, 4)
    ]
    return [*_require(gpus, result), *_mig_instances(run, gpus)]


def _mig_instances(run: RunCommand, gpus: list[Card]) -> Iterator[Card]:
    parent, sizes = None, functools.cache(lambda gpu: _mig_sizes(run, gpu))
    for line in _output(run, "nvidia-smi", "-L").splitlines():
        if gpu := re.match(r"GPU (\d+):", line):
            parent = next((card for card in gpus if card.index == gpu[1]), None)
        elif parent and (
            mig := re.match(r"\s+MIG (\S+)\s+Device\s+(\d+):.*\(UUID: (MIG-[^)]+)\)", line)
        ):
            profile, number, uuid = mig.groups()
            # A profile like `1c.3g.20gb` shares its memory with others, and has no size.
            if memory := _nominal_size(profile):
                memory = sizes(parent.index).get(number) or memory
            model = f"{parent.model} {profile}"
            yield Card(index=uuid, uuid=uuid, model=model, memory=memory, parent=parent)


def _mig_sizes(run: RunCommand, gpu: str) -> dict[str, int]:
    """Returns the bytes of each instance by its number, if the user has the right to see them."""
    # Imported late, so that a run without MIG does not pay for it.
    import xml.etree.ElementTree as ET

    try:
        report = ET.fromstring(_output(run, "nvidia-smi", "-q", "-x", "-i", gpu))
    except ET.ParseError:
        return {}
    return {
        device.findtext("index", ""): _mebibytes(device.findtext("fb_memory_usage/total"))
        for device in report.iterfind("gpu/mig_devices/mig_device")
    }


def _nominal_size(profile: str) -> int:
    """Returns the bytes by a profile's name, which rounds up: most hold that many times 10⁹."""
    match = re.match(r"\d+g\.(\d+)gb", profile)
    return _SHORT_PROFILES.get(match[0], int(match[1]) * 10**9) if match else 0


def _nvidia_usage(run: RunCommand, cards: list[Card]) -> Usage:
    used = _rows(_output(run, "nvidia-smi", "--query-gpu=index,memory.used", _CSV), 2)
    apps = _output(run, "nvidia-smi", "--query-compute-apps=pid,gpu_uuid,used_memory", _CSV)
    return Usage(
        {index: _mebibytes(size) for index, size in used if size[:1].isdecimal()},
        {(int(pid), uuid): _mebibytes(size) for pid, uuid, size in _rows(apps, 3)},
    )


def _amd_entries(text: str) -> list[dict[str, Any]]:
    """Parses amd-smi's list of GPUs, which from ROCm 7 some commands put under `gpu_data`."""
    # Warnings may stand before the JSON and after it.
    start = re.search(r"(?m)^[\[{]", text)
    try:
        data = json.JSONDecoder().raw_decode(text, start.start() if start else 0)[0]
    except ValueError:
        return []
    entries = data.get("gpu_data", [data]) if isinstance(data, dict) else data
    is_list = isinstance(entries, list)
    return [it for it in entries if isinstance(it, dict) and "gpu" in it] if is_list else []


def _amd_memory(run: RunCommand, kind: str) -> dict[str, dict[str, int]]:
    """Returns the "total" or the "used" bytes, by the tool's number of each card and by pool."""
    entries = _amd_entries(_output(run, "amd-smi", "metric", "--mem-usage", "--json"))
    return {
        str(entry["gpu"]): {it: _mebibytes(sizes.get(f"{kind}_{it}")) for it in ("vram", "gtt")}
        for entry in entries
        if isinstance(sizes := entry.get("mem_usage"), dict)
    }


def _with_memory(card: Card, totals: dict[str, dict[str, int]]) -> Card:
    """Returns the card with its size: that of its VRAM, or for an APU that of its GTT.

    An APU's VRAM is a small carve-out, and its kernels use the system's memory through GTT.
    Discrete cards have a GTT too, often a larger one, so only the size of the VRAM tells.
    """
    sizes = totals.get(card.address[0], {})
    vram, gtt = sizes.get("vram", 0), sizes.get("gtt", 0)
    if 0 < vram <= _LARGEST_CARVE_OUT and gtt > vram:
        return replace(card, memory=gtt, memory_pool="gtt")
    return replace(card, memory=vram)


def _amd_cards(run: RunCommand) -> list[Card]:
    # -e, from ROCm 6.4, adds the runtime's own numbers, which need not be the tool's.
    result = run(("amd-smi", "list", "-e", "--json"))
    if result.failure:
        result = run(("amd-smi", "list", "--json"))
    totals, cards = _amd_memory(run, "total"), []
    for entry in _amd_entries(result.output):
        known = {name: str(value) for name, value in entry.items() if "N/A" not in str(value)}
        gpu, uuid = known["gpu"], known.get("hip_uuid") or known.get("uuid", "")
        index = known.get("hip_id", gpu)
        cards.append(_with_memory(Card(index=index, uuid=uuid, address=(gpu,)), totals))
    return _drop_shared_uuids(_counted_from_zero(_require(cards, result)))


def _counted_from_zero(cards: list[Card]) -> list[Card]:
    """Renumbers cards as runtimes do. In a container with some, a tool keeps the host's numbers."""
    in_order = sorted(cards, key=lambda card: int(card.index))
    return [replace(card, index=str(position)) for position, card in enumerate(in_order)]


def _drop_shared_uuids(cards: list[Card]) -> list[Card]:
    """Drops each UUID that several cards have, as the partitions of one AMD card may."""
    counts = Counter(card.uuid for card in cards)
    return [replace(card, uuid="") if counts[card.uuid] > 1 else card for card in cards]


def _amd_usage(run: RunCommand, cards: list[Card]) -> Usage:
    return _by_index(cards, _amd_memory(run, "used"))


def _by_index(cards: list[Card], used: dict[str, dict[str, int]]) -> Usage:
    """Converts `used`, which is by the tool's own numbers and by pool, to the cards' indexes."""
    sizes = {it.index: used.get(it.address[0], {}).get(it.memory_pool) for it in cards}
    return Usage({index: size for index, size in sizes.items() if size is not None})


def _rocm_memory(run: RunCommand, label: str) -> dict[str, dict[str, int]]:
    """Returns the bytes under that label, by the tool's number of each card and by pool."""
    text = _output(run, "rocm-smi", "--showmeminfo", "vram", "gtt")
    sizes: dict[str, dict[str, int]] = {}
    for number, pool, size in re.findall(
        rf"GPU\[(\d+)\]\s*: (VRAM|GTT) {label} \(B\): (\d+)", text
    ):
        sizes.setdefault(number, {})[pool.lower()] = int(size)
    return sizes


def _rocm_cards(run: RunCommand) -> list[Card]:
    result = run(("rocm-smi", "--showid"))
    numbers = dict.fromkeys(re.findall(r"GPU\[(\d+)\]", result.output))
    text = _output(run, "rocm-smi", "--showuniqueid")
    ids = dict(re.findall(r"GPU\[(\d+)\]\s*: Unique ID: (?:0x)?([0-9a-f]+)", text))
    totals, cards = _rocm_memory(run, "Total Memory"), []
    for number in numbers:
        uuid = f"GPU-{ids[number]:0>16}" if number in ids else ""
        cards.append(_with_memory(Card(index=number, uuid=uuid, address=(number,)), totals))
    return _drop_shared_uuids(_counted_from_zero(_require(cards, result)))


def _rocm_usage(run: RunCommand, cards: list[Card]) -> Usage:
    return _by_index(cards, _rocm_memory(run, "Total Used Memory"))


def _ascend_memory(run: RunCommand, address: tuple[str, ...]) -> tuple[int, int]:
    """Returns a chip's total and used bytes. The tool gives the use in whole percent."""
    text = _output(run, "npu-smi", "info", "-t", "usages", *address)
    for kind in ("HBM", "DDR", "Memory"):
        total = re.search(rf"{kind} Capacity\(MB\)\s*: ([1-9]\d*)", text)
        if total and (rate := re.search(rf"{kind} Usage Rate\(%\)\s*: (\d+)", text)):
            return _mebibytes(total[1]), _mebibytes(total[1]) * int(rate[1]) // 100
    return 0, 0


def _ascend_cards(run: RunCommand) -> list[Card]:
    result = run(("npu-smi", "info", "-m"))
    cards = []
    for row in _ascend_rows(result.output):
        board, chip = row["NPU ID"], row.get("Chip ID", "0")
        # A 950 has one chip a board, no logical ids, and a tool that refuses -c.
        index = row.get("Chip Logic ID", board)
        address = ("-i", board, "-c", chip) if "Chip Logic ID" in row else ("-i", board)
        model = row.get("Chip Name", "")
        # A board's controller is a chip too.
        if index.isdecimal() and model != "Mcu":
            memory = _ascend_memory(run, address)[0]
            uuid = f"ascend-{board}-{chip}"
            cards.append(Card(index=index, uuid=uuid, model=model, memory=memory, address=address))
    _require(cards, result)
    return cards if "Chip Logic ID" in result.output else _counted_from_zero(cards)


def _ascend_rows(text: str) -> Iterator[dict[str, str]]:
    """Yields each row by the names in the header, which differ between generations."""
    names: list[str] = []
    for line in text.splitlines():
        if "NPU ID" in line:
            names = re.findall(r"\S.*?(?:ID|Name|Count)\b|\S+", line)
        elif names and line.strip()[:1].isdecimal():
            # The last column, a chip's name, may have spaces.
            yield dict(zip(names, line.strip().split(maxsplit=len(names) - 1), strict=False))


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
