"""Device masks: position 0 is `cpu`, and position k is `cuda:(k-1)`."""

import os
import re
from dataclasses import dataclass

from testlanes import variables

DEFAULT_MASK = "110"


@dataclass(frozen=True)
class Mask:
    text: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[01]+X?|X", self.text):
            raise ValueError(
                f"{self.text!r} is not a device mask: write a 0 or 1 for cpu, cuda:0, cuda:1 and "
                "so on, and optionally an X for all later devices, as in 110 or 00X"
            )

    @classmethod
    def of_gpus(cls, indexes: list[int]) -> "Mask":
        gpus = range(max(indexes, default=0) + 1)
        return cls("0" + "".join("1" if gpu in indexes else "0" for gpu in gpus))

    @property
    def is_shard(self) -> bool:
        """Whether the mask leaves out both `cpu` and `cuda:0`. Only such a mask deselects tests."""
        return not (self.allows("cpu") or self.allows("cuda:0"))

    def allows(self, device: str) -> bool:
        match = re.fullmatch(r"cpu|cuda(?::(\d+))?", device)
        if match is None:
            return False
        position = 0 if device == "cpu" else int(match[1] or 0) + 1
        bits = self.text.rstrip("X")
        return bits[position] == "1" if position < len(bits) else self.text.endswith("X")


def active_devices(gpu_count: int | None = None) -> list[str]:
    """Returns the devices that this process's mask makes active; `["cpu", "cuda:0"]` with no mask.

    `gpu_count` is how many GPUs the machine has, and any beyond that are left out. It is required
    if the mask ends in `X`.
    """
    mask = Mask(next(filter(None, map(os.environ.get, variables.MASKS)), DEFAULT_MASK))
    if gpu_count is None:
        if mask.text.endswith("X"):
            raise ValueError(
                f"the device mask {mask.text} is open-ended: pass the number of GPUs, "
                "as in active_devices(torch.cuda.device_count())"
            )
        gpu_count = len(mask.text) - 1
    devices = ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]
    return [device for device in devices if mask.allows(device)]
