"""`rope`, as a product of complex numbers, with the scalings that Transformers defines."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def rope(
    x: np.ndarray,
    positions: np.ndarray,
    base: float = 10_000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    scaling: Mapping[str, Any] | None = None,
) -> Any:
    scaling = scaling or {}
    base = scaling.get("rope_theta", base)
    if rotary_dim is None:
        rotary_dim = int(x.shape[-1] * scaling.get("partial_rotary_factor", 1))
    frequencies, gain = _frequencies(base, rotary_dim, scaling)
    turn = gain * np.exp(1j * positions[..., None, None] * frequencies)
    pairs = np.arange(rotary_dim // 2)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))

    def rotate(array: np.ndarray, by: np.ndarray) -> np.ndarray:
        out, turned = array.copy(), (array[..., real] + 1j * array[..., imaginary]) * by
        out[..., real], out[..., imaginary] = turned.real, turned.imag
        return out

    return rotate(x, turn), lambda cotangent: {"x": rotate(cotangent, turn.conj())}


def _frequencies(base: float, size: int, scaling: Mapping[str, Any]) -> tuple[np.ndarray, float]:
    plain = np.array([1 / base ** (i / size) for i in range(0, size, 2)])
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "linear":
        return plain / scaling["factor"], 1
    if kind == "llama3":
        return np.array([_llama3(frequency, scaling) for frequency in plain]), 1
    if kind == "yarn":
        return _yarn(plain, base, size, scaling), _yarn_gain(scaling)
    return plain, 1


def _llama3(frequency: float, scaling: Mapping[str, Any]) -> float:
    context, wavelength = scaling["original_max_position_embeddings"], 2 * math.pi / frequency
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    if wavelength < context / high:
        return frequency
    if wavelength > context / low:
        return frequency / scaling["factor"]
    smooth = (context / wavelength - low) / (high - low)
    return (1 - smooth) * frequency / scaling["factor"] + smooth * frequency


def _yarn(plain: np.ndarray, base: float, size: int, scaling: Mapping[str, Any]) -> np.ndarray:
    rotations = np.array([scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1])
    context = scaling["original_max_position_embeddings"]
    low, high = size * np.log(context / (2 * math.pi * rotations)) / (2 * math.log(base))
    if scaling.get("truncate", True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    high += 0.001 * (low == high)
    ramp = np.clip((np.arange(len(plain)) - low) / (high - low), 0, 1)
    return plain / scaling["factor"] * ramp + plain * (1 - ramp)


def _yarn_gain(scaling: Mapping[str, Any]) -> float:
    if scaling.get("attention_factor") is not None:
        return scaling["attention_factor"]
    if scaling["factor"] <= 1:
        return 1
    growth = 0.1 * math.log(scaling["factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (growth * scaling["mscale"] + 1) / (growth * scaling["mscale_all_dim"] + 1)
    return growth + 1
