"""Finds the pool: which devices, of which vendor, and how a process numbers them."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from testlanes import variables
from testlanes.devices.pool import Device, Pool
from testlanes.devices.vendors import ASCEND, NVIDIA, VENDORS, Card, ToolFailed, Vendor
from testlanes.mask import Mask
from testlanes.model.control import RunCommand
from testlanes.model.errors import UsageError
from testlanes.model.placeholders import placeholders_in
from testlanes.model.settings import Settings

_NAME_THEM = "Name the devices, as in --devices 0,1."
_PCI_ORDER = "PCI_BUS_ID"
_NO_DEVICE = "none"


@dataclass(frozen=True)
class _Machine:
    """What the environment and the vendor's tool say, before any pool is chosen."""

    environment: Mapping[str, str]
    vendor: Vendor | None
    cards: list[Card]
    tool_failure: str
    # The variable that limits what a process sees, and those devices in its order.
    variable: str
    visible: tuple[str, ...]

    @property
    def vendors_variable(self) -> str:
        return self.vendor.variable if self.vendor else variables.CUDA

    def card(self, name: str) -> Card | None:
        """Returns the card with that index, or with a UUID that starts so."""
        name = self._through_rocr(name)
        if name.isdecimal():
            return next((card for card in self.cards if card.index == name), None)
        matches = [card for card in self.cards if card.uuid.lower().startswith(name.lower())]
        return matches[0] if len(matches) == 1 else None

    def lacks(self, name: str) -> bool:
        """Returns whether the tool shows that there is no such device. It may lack some UUIDs."""
        knows_all_uuids = self.vendor is NVIDIA and all(card.uuid for card in self.cards)
        meant = self._through_rocr(name)
        is_index = meant.isdecimal() or meant == _NO_DEVICE
        can_tell = is_index or (knows_all_uuids and not meant.startswith("MIG-GPU-"))
        return bool(self.cards) and can_tell and not self.card(name)

    def _through_rocr(self, name: str) -> str:
        """Translates HIP's index, which counts among the devices that ROCR's variable leaves."""
        may_be_amd = self.vendor is None or variables.ROCR in self.vendor.variables
        is_by_hip = may_be_amd and self.variable != variables.ROCR
        if not (is_by_hip and name.isdecimal() and variables.ROCR in self.environment):
            return name
        left = _ids_in(self.environment[variables.ROCR])
        return left[int(name)] if int(name) < len(left) else _NO_DEVICE

    def same(self, name: str, among: Sequence[str]) -> str | None:
        """Returns the name in `among` that means the same device."""
        card = self.card(name)
        return next((it for it in among if it == name or (card and self.card(it) == card)), None)


def find_pool(settings: Settings, run: RunCommand) -> Pool:
    """Returns the devices that were named or found; under a shard mask, only its active ones."""
    if not settings.devices:
        return Pool()
    machine = _survey_machine(settings, run)
    is_auto = settings.devices == ("auto",)
    outer, outer_memory, outer_folder = _outer_lease()
    ids = _discover(machine, outer if outer_folder else None) if is_auto else settings.devices
    ids, cautions = _drop_missing_ids(machine, ids, settings)
    _require_distinct(machine, ids)
    if machine.vendor is ASCEND or machine.variable == variables.ASCEND:
        ids = tuple(sorted(ids, key=lambda name: name.rjust(9)))
    env = _order_variables(machine, is_auto)
    cautions += _outside_the_allocation(machine, ids, settings)
    if machine.vendor and (unknown := [name for name in ids if not machine.card(name)]):
        cautions.append(f"{machine.vendor.tool} knows no device {', '.join(unknown)}")
    ordinals = dict.fromkeys(ids, 0)
    if settings.has_shard_mask:
        ordinals, visibility = _spread(machine, ids, Mask(settings.device_mask))
        env |= visibility
    is_order_unknown = _has_unknown_order(machine, env)
    if is_order_unknown and any(name.isdecimal() for name in ordinals):
        cautions.append(
            "the GPUs differ, so CUDA may number them unlike nvidia-smi, and each is locked as if "
            f"it could be any. Set {variables.CUDA_ORDER}={_PCI_ORDER}, or use UUIDs."
        )
    devices = {}
    for name, ordinal in ordinals.items():
        may_be_any = is_order_unknown and name.isdecimal()
        device = _any_card(machine, name) if may_be_any else _one_card(machine, name)
        device = replace(device, memory=settings.device_memory or device.memory, ordinal=ordinal)
        if machine.same(name, outer):
            device = replace(device, memory=outer_memory or device.memory, lock_folder=outer_folder)
        devices[name] = device
    leasing = _lease_variables(machine, settings, is_auto)
    return Pool(
        devices=devices,
        vendor=machine.vendor,
        variables=leasing,
        # Ray refuses ROCR's variable alone, and torch counts by it unless HIP's is set.
        counting_variables=(variables.HIP,) if leasing == (variables.ROCR,) else (),
        env=env,
        cautions=tuple(cautions),
    )


def _drop_missing_ids(
    machine: _Machine, ids: tuple[str, ...], settings: Settings
) -> tuple[tuple[str, ...], list[str]]:
    """Drops the ids that the machine lacks, on which tests would skip, with a caution for them."""
    is_auto = settings.devices == ("auto",)
    # Ids that hide no device may be made up, or be positions under a mask.
    is_own_naming = settings.device_env is not None or _is_handed_ids(settings)
    if not is_auto and (is_own_naming or settings.has_shard_mask):
        return ids, []
    lacking = [name for name in ids if machine.lacks(name)]
    if not (lacking and machine.vendor):
        return ids, []
    unknown = f"{machine.vendor.tool} knows no device {', '.join(lacking)}"
    # The runtimes ignore what follows the first unknown id in their variable.
    kept = ids[: ids.index(lacking[0])] if is_auto else tuple(it for it in ids if it not in lacking)
    if not kept:
        hint = "Name devices that it lists. For ids that are made up, set device-env = []."
        hint = f"Correct or unset {machine.variable}." if is_auto else hint
        raise UsageError(f"{unknown}, so tests would see none", hint)
    return kept, [f"{unknown}, so the pool has only {', '.join(kept)}"]


def _is_handed_ids(settings: Settings) -> bool:
    return "devices" in placeholders_in(*settings.pytest_args, *settings.env.values())


def _ids_in(text: str) -> tuple[str, ...]:
    """Returns the ids in a variable. As in the runtimes, an invalid one such as -1 ends them."""
    words = filter(None, map(str.strip, text.split(",")))
    is_valid = re.compile(r"\d+|\w+-[\w/-]+").fullmatch
    return tuple(dict.fromkeys(itertools.takewhile(is_valid, words)))


def _survey_machine(settings: Settings, run: RunCommand) -> _Machine:
    fixed = {name: value for name, value in settings.env.items() if not placeholders_in(value)}
    environment = os.environ | fixed
    installed = [vendor for vendor in VENDORS if vendor.is_installed]
    named = [it for it in installed if any(name in environment for name in it.variables)]
    vendor, cards, failure = None, [], ""
    for candidate in named or installed:
        try:
            vendor, cards = candidate, candidate.cards(run)
            break
        except ToolFailed as error:
            failure = failure or str(error)
    own = [*(settings.device_env or ()), *(vendor.variables if vendor else ())]
    others = [name for each in VENDORS for name in each.variables if name in environment]
    # Launchers set every vendor's variable, or empty the others': those with devices come first.
    others.sort(key=lambda name: not _ids_in(environment[name]))
    variable = next((name for name in (*own, *others) if name in environment), "")
    if vendor and variable and variable not in own:
        vendor, cards = None, []
    is_amd = variable == variables.HIP or (vendor and variables.ROCR in vendor.variables)
    by_rocr = _ids_in(environment.get(variables.ROCR, "0"))
    # An outer run has set HIP's variable only to count the devices that it has left in ROCR's.
    is_leased_by_rocr = variables.ROCR in environment and by_rocr == _outer_lease()[0]
    if is_amd and (is_leased_by_rocr or not by_rocr):
        variable = variables.ROCR
    visible = _ids_in(environment.get(variable, ""))
    return _Machine(environment, vendor, cards, failure, variable, visible)


def _outer_lease() -> tuple[tuple[str, ...], int, str]:
    """Returns the devices, bytes on each and folder of the test that has started this run."""
    match = re.fullmatch(r"(\S*) (\d+) (.+)", os.environ.get(variables.LEASE, ""))
    if match is None or not os.path.isdir(match[3]):
        return (), 0, ""
    return _ids_in(match[1]), int(match[2]), match[3]


def _discover(machine: _Machine, outer: tuple[str, ...] | None) -> tuple[str, ...]:
    if outer is not None and not (machine.visible and set(machine.visible) <= set(outer)):
        if not outer:
            message = "--devices auto found none, because the test that runs it has leased none"
            raise UsageError(message, "Raise that test's device_count.")
        return outer
    if name := machine.variable:
        if not machine.visible:
            message = f"--devices auto found none, because {name} hides them"
            raise UsageError(message, f"Unset {name}, or leave out --devices.")
        is_tool_of_variable = any(it.is_installed and name in it.variables for it in VENDORS)
        if machine.tool_failure and not machine.cards and is_tool_of_variable:
            message = f"--devices auto cannot tell whether the devices in {name} are there"
            raise UsageError(f"{message}:\n{machine.tool_failure}", _NAME_THEM)
        return machine.visible
    if machine.cards:
        # A GPU that is divided can only be used through its instances.
        divided = {card.parent for card in machine.cards}
        indexes = [card.index for card in machine.cards if card not in divided]
        return tuple(sorted(indexes, key=lambda name: int(name) if name.isdecimal() else 2**31))
    if machine.tool_failure:
        raise UsageError(f"--devices auto found none:\n{machine.tool_failure}", _NAME_THEM)
    tools = ", ".join(vendor.tool for vendor in VENDORS)
    raise UsageError(f"--devices auto has no tool to ask: none of {tools} is on PATH", _NAME_THEM)


def _require_distinct(machine: _Machine, ids: Sequence[str]) -> None:
    cards = {name: card for name in ids if (card := machine.card(name))}
    for (one, first), (other, second) in itertools.combinations(cards.items(), 2):
        if first in (second, second.parent) or second == first.parent:
            raise UsageError(
                f"the devices {one} and {other} are one card",
                "Name it once. To share it, set processes-per-device.",
            )


def _order_variables(machine: _Machine, is_auto: bool) -> dict[str, str]:
    """Has CUDA count in PCI order, as nvidia-smi does. By default it puts the fastest first."""
    has_own_order = variables.CUDA_ORDER in machine.environment and not is_auto
    if machine.vendor is not NVIDIA or machine.variable or has_own_order:
        return {}
    return {variables.CUDA_ORDER: _PCI_ORDER}


def _has_unknown_order(machine: _Machine, env: Mapping[str, str]) -> bool:
    """Returns whether CUDA may reorder the cards. It leaves those of one model in PCI order."""
    order = {**machine.environment, **env}.get(variables.CUDA_ORDER)
    models = {card.model for card in machine.cards if not card.parent}
    return machine.vendor is NVIDIA and order != _PCI_ORDER and len(models) > 1


def _one_card(machine: _Machine, name: str) -> Device:
    card = machine.card(name)
    if card is None or not card.uuid:
        return Device(card=card, memory=card.memory if card else 0, lock=name)
    # A run that lacks the vendor's tool locks the name that it was given. These locks are shared,
    # since another container's card may have the same index.
    aliases = {name, card.index}
    if card.parent:
        aliases |= {card.parent.index, card.parent.uuid}
    shared = tuple(sorted(aliases - {card.uuid, ""}))
    return Device(card=card, memory=card.memory, lock=card.uuid, shared_locks=shared)


def _any_card(machine: _Machine, name: str) -> Device:
    gpus = [card for card in machine.cards if not card.parent]
    uuids = tuple(card.uuid for card in gpus if card.uuid)
    return Device(memory=min(card.memory for card in gpus), lock=name, shared_locks=uuids)


def _outside_the_allocation(
    machine: _Machine, ids: Sequence[str], settings: Settings
) -> Iterator[str]:
    outside = [name for name in ids if not machine.same(name, machine.visible)]
    # If nothing is hidden, no variable is changed, and ids are positions among the visible devices.
    is_hiding = not settings.has_shard_mask and settings.device_env != ()
    if machine.variable and outside and is_hiding:
        given = f"{machine.variable}={machine.environment[machine.variable]}"
        yield (
            f"the pool reaches {', '.join(outside)}, outside {given}, which may be someone "
            "else's. --devices auto keeps to that list."
        )


def _lease_variables(machine: _Machine, settings: Settings, is_auto: bool) -> tuple[str, ...]:
    # A suite that is handed ids which the user has named picks among all devices itself.
    if _is_handed_ids(settings) and not is_auto:
        return (variables.CUDA,)
    variable = machine.variable or machine.vendors_variable
    if variable not in (variables.CUDA, variables.HIP):
        return (variable,)
    # HIP reads both variables, and frameworks refuse two that differ.
    in_use = {variable, *machine.environment}
    if machine.vendor and variables.HIP in machine.vendor.variables:
        in_use.add(variables.HIP)
    return tuple(name for name in (variables.CUDA, variables.HIP) if name in in_use)


def _spread(
    machine: _Machine, ids: Sequence[str], mask: Mask
) -> tuple[dict[str, int], dict[str, str]]:
    """Returns the N of `cuda:N` of each active device, and the variables that make it so."""
    env: dict[str, str] = {}
    cards = [machine.card(name) for name in ids]
    indexes = [card.index if card else name for name, card in zip(ids, cards, strict=True)]
    if machine.variable:
        ordinals = _among_the_visible(machine, ids, mask)
    elif all(index.isdecimal() for index in indexes):
        ordinals = {name: int(index) for name, index in zip(ids, indexes, strict=True)}
    else:
        env = {machine.vendors_variable: ",".join(ids)}
        ordinals = {name: position for position, name in enumerate(ids)}
    if not (active := {name: at for name, at in ordinals.items() if mask.allows(f"cuda:{at}")}):
        raise UsageError(
            f"the device mask {mask.text} makes none of the devices {', '.join(ordinals)} active",
            "Position 0 of a mask is cpu, and position k is cuda:(k-1). Change one of the two.",
        )
    return active, env


def _among_the_visible(machine: _Machine, ids: Sequence[str], mask: Mask) -> dict[str, int]:
    """Returns each device's position among the visible ones, since a mask changes no variable."""
    visible = machine.visible
    aliases = {name: alias for name in ids if (alias := machine.same(name, visible))}
    if len(aliases) == len(ids):
        return {name: visible.index(alias) for name, alias in aliases.items()}
    if all(name.isdecimal() and int(name) < len(visible) for name in ids):
        return {visible[int(position)]: int(position) for position in ids}
    raise UsageError(
        f"under the device mask {mask.text}, tests see only {machine.variable}="
        f"{','.join(visible)}, but the pool is {','.join(ids)}",
        f"Pass --devices auto, or unset {machine.variable}.",
    )
