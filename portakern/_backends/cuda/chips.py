"""What a kernel needs to know of the GPU that a call is lowered for."""

import contextlib
import dataclasses
import re
from typing import Any

import jax

from portakern.extend import Call

TURING, AMPERE, ADA, HOPPER, BLACKWELL = 75, 80, 89, 90, 100
FIRST_WITH_8_BITS = {"int8": TURING, "fp8": ADA}  # that has such tensor cores

# The most that a thread block may ask for, in KiB, by compute capability.
_SHARED_MEMORY = {60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_SHARED_MEMORY |= {100: 227, 103: 227, 120: 99, 121: 99}

# Multiprocessors by model, for each compute capability. Only for lowering without the device.
_MODELS = {
    60: {"P100": 56},
    61: {"P4": 20, "P40": 30, "GTX 1070": 15, "GTX 1080": 20, "GTX 1080 Ti": 28},
    70: {"V100": 80, "V100S": 80, "TITAN V": 80},
    75: {"T4": 40, "T4G": 40, "TITAN RTX": 72}
    | {"Quadro RTX 4000": 36, "Quadro RTX 5000": 48, "Quadro RTX 6000": 72, "Quadro RTX 8000": 72}
    | {"RTX 2060": 30, "RTX 2070": 36, "RTX 2080": 46, "RTX 2080 Ti": 68},
    80: {"A30": 56, "A100": 108, "A800": 108},
    86: {"A2": 10, "A10": 72, "A10G": 80, "A16": 10, "A40": 84}
    | {"RTX A2000": 26, "RTX A4000": 48, "RTX A4500": 56, "RTX A5000": 64, "RTX A6000": 84}
    | {"RTX 3050": 20, "RTX 3060": 28, "RTX 3070": 46, "RTX 3080": 68, "RTX 3090": 82},
    87: {"Orin": 16},
    89: {"L4": 58, "L20": 92, "L40": 142, "L40S": 142}
    | {"RTX 2000 Ada": 22, "RTX 4000 Ada": 48, "RTX 5000 Ada": 100, "RTX 6000 Ada": 142}
    | {"RTX 4050": 20, "RTX 4060": 24, "RTX 4070": 46, "RTX 4080": 76, "RTX 4090": 128},
    90: {"H20": 78, "H100": 132, "H100 PCIe": 114, "H200": 132, "H800": 132, "GH200": 132},
    100: {"B100": 148, "B200": 148, "GB200": 152},
    103: {"B300": 148, "GB300": 152},
    120: {"RTX PRO 4000": 70, "RTX PRO 5000": 110, "RTX PRO 6000": 188}
    | {"RTX 5050": 20, "RTX 5060": 30, "RTX 5070": 48, "RTX 5080": 84, "RTX 5090": 170},
    121: {"GB10": 48},
}


@dataclasses.dataclass(frozen=True)
class Chip:
    """A GPU.

    Attributes:
      name: its device kind, for messages.
      capability: its compute capability, as in "sm_89".
      multiprocessors: how many it has.
      shared_memory: the most bytes that one thread block may ask for.
      is_known: False if it is absent and its name is not in the table. The figures are then a
        T4's, the least that any kernel takes, and code for it must be portable PTX.
    """

    name: str
    capability: int
    multiprocessors: int
    shared_memory: int
    is_known: bool = True

    def __str__(self) -> str:
        if self.is_known:
            return f"{self.name} (sm_{self.capability})"
        return f"{self.name}, whose compute capability is not known without the device"


def chip_of(call: Call) -> Chip:
    return _of_kind(call.chip)


def compute_formats(op: str, kind: str) -> list[str]:
    """Experts would be rounded again for each tile, and a loss in int8 sums in short groups."""
    first = {"bfloat16": AMPERE} | (FIRST_WITH_8_BITS if op == "matmul" else {})
    first |= {"fp8": ADA} if op == "linear_cross_entropy" else {}
    chip = _of_kind(kind)
    return [name for name in first if chip.is_known and chip.capability >= first[name]]


def _of_kind(kind: str | None) -> Chip:
    for device in _present():
        if device.device_kind == kind and hasattr(device, "compute_capability"):
            return _read(device)
    return _named(kind or "an unnamed GPU")


def _present() -> list[Any]:
    # The default device may be one that is only described, to compile for.
    default = getattr(jax.config, "jax_default_device", None)
    devices = [default] if hasattr(default, "device_kind") else []
    with contextlib.suppress(RuntimeError):
        devices += jax.local_devices(backend="cuda")
    return devices


def _read(device: Any) -> Chip:
    major, minor = map(int, re.findall(r"\d+", device.compute_capability))
    return Chip(
        device.device_kind,
        10 * major + minor,
        int(device.core_count),
        int(device.shared_memory_per_block_optin),
    )


def _named(name: str) -> Chip:
    """The longest model that the name holds as whole words, as "Tesla T4" does and "T400" not."""
    words = f" {re.sub(r'[^a-z0-9]+', ' ', name.lower())} "
    matches = [
        (len(model), capability, multiprocessors)
        for capability, models in _MODELS.items()
        for model, multiprocessors in models.items()
        if f" {model.lower()} " in words
    ]
    _, capability, multiprocessors = max(matches, default=(0, TURING, _MODELS[TURING]["T4"]))
    return Chip(name, capability, multiprocessors, _SHARED_MEMORY[capability] << 10, bool(matches))
