"""One machine's devices: what each is, how it is locked, and how a process is given it."""

from dataclasses import dataclass, field

from testlanes.devices.vendors import Card, Vendor


@dataclass(frozen=True, kw_only=True)
class Device:
    """`card` is None if no tool knows it."""

    card: Card | None = None
    memory: int = 0
    # Nobody else may hold this name; and nobody may hold these others as their own.
    lock: str
    shared_locks: tuple[str, ...] = ()
    # Where a run above this one, which holds it, has its children lock it.
    lock_folder: str = ""
    # The N of `cuda:N` under a spread mask.
    ordinal: int = 0


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The devices are by their ids, as they were named or found."""

    devices: dict[str, Device] = field(default_factory=dict)
    vendor: Vendor | None = None
    # Those that take a lease's ids, unless `device-env` names others.
    variables: tuple[str, ...] = ()
    # Those that count among the devices which the others leave, and so take 0, 1 and on.
    counting_variables: tuple[str, ...] = ()
    # What else makes those ids mean the cards that were locked.
    env: dict[str, str] = field(default_factory=dict)
    cautions: tuple[str, ...] = ()

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(self.devices)

    @property
    def memory(self) -> dict[str, int]:
        return {name: device.memory for name, device in self.devices.items() if device.memory}
