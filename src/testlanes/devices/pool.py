"""The devices of a machine: what each is, how it is locked, and how a process is given it."""

from dataclasses import dataclass, field

from testlanes.devices.vendors import Card, Vendor


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device of the pool. `card` is None if no vendor's tool knows it."""

    card: Card | None = None
    memory: int = 0
    # The name of the exclusive lock, and the device's other names, which get shared locks.
    lock: str
    shared_locks: tuple[str, ...] = ()
    # If an outer run holds the device: the folder in which the runs inside it lock the device.
    lock_folder: str = ""
    # The N of `cuda:N` under a spread mask.
    ordinal: int = 0


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The devices that can be leased, by their ids as they were named or found."""

    devices: dict[str, Device] = field(default_factory=dict)
    vendor: Vendor | None = None
    # The variables that take a lease's ids, unless `device-env` names others.
    variables: tuple[str, ...] = ()
    # The variables that index the devices which the others leave visible: they take 0, 1 and on.
    counting_variables: tuple[str, ...] = ()
    # Further variables that make those ids mean the cards that were locked.
    env: dict[str, str] = field(default_factory=dict)
    cautions: tuple[str, ...] = ()

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(self.devices)

    @property
    def memory(self) -> dict[str, int]:
        return {name: device.memory for name, device in self.devices.items() if device.memory}
