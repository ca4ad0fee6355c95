"""Which devices of one machine have room for a need, so that no card holds more than it can."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from testlanes.model.plan import Placement

# So fine that rounding down never lets a byte too many in.
_WHOLE = 2**64


class Cards:
    """For one round of placing. `memory` is a need's bytes on each card, or 0 if it has not said.

    Loads are shares of a card, of which `_WHOLE` fills it.
    """

    def __init__(
        self, totals: Mapping[str, int], processes_per_device: int, placed: Iterable[Placement]
    ) -> None:
        self._totals = totals
        self._undeclared = _WHOLE // processes_per_device
        self.loads = self._loads_of(placed)
        # What later needs may still put on a card that an earlier one waits for.
        self._spare: dict[str, int] = {}

    @property
    def has_set_aside(self) -> bool:
        return bool(self._spare)

    def free(self, memory: int, devices: Iterable[str]) -> list[str]:
        return [device for device in devices if self._share(memory, device) <= self._room(device)]

    def set_aside(
        self, count: int, memory: int, devices: Sequence[str], passers: Iterable[Placement]
    ) -> None:
        """Keep room for a need on the cards where least stands before it.

        `passers` have started while it waited. They may take only what it will not need, so it
        fits once the others have ended.
        """
        passed = self._loads_of(passers)
        spare = {name: _WHOLE - self._share(memory, name) - passed[name] for name in devices}
        nearest = sorted(
            devices, key=lambda name: (spare[name] < 0, self.loads[name] - passed[name])
        )
        self._spare = {name: spare[name] for name in nearest[:count]}

    def _loads_of(self, placed: Iterable[Placement]) -> dict[str, int]:
        loads: dict[str, int] = defaultdict(int)
        for placement in placed:
            for device in placement.devices:
                loads[device] += self._share(placement.memory, device)
        return loads

    def _share(self, memory: int, device: str) -> int:
        total = self._totals.get(device, 0)
        return memory * _WHOLE // total if memory and total else self._undeclared

    def _room(self, device: str) -> int:
        return min(_WHOLE - self.loads[device], self._spare.get(device, _WHOLE))
