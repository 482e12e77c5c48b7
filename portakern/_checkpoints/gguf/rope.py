"""A GGUF file's RoPE settings, as Transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np

from portakern._checkpoints.gguf.blocks import Tensor
from portakern._checkpoints.gguf.metadata import Metadata
from portakern._ops.rope_scaling import Scaling, frequencies

_CONTEXT = "original_max_position_embeddings"
_HONOURED = (
    *("freq_base", "dimension_count", "scale_linear", "scaling.type", "scaling.factor"),
    *("scaling.original_context_length", "scaling.finetuned"),
    *("scaling.yarn_beta_fast", "scaling.yarn_beta_slow", "scaling.yarn_truncate"),
)
_NEUTRAL = {
    "scaling.attn_factor": 1,
    "scaling.yarn_attn_factor": 1,
    "scaling.yarn_ext_factor": -1,
    "scaling.yarn_log_multiplier": 0,
}


def read_rope(settings: Metadata, head_dim: int, divisors: Tensor | None) -> Scaling:
    """`divisors` is the tensor rope_freqs, which slows each pair of features by its own factor."""
    for key, value in settings.values.items():
        name = key.removeprefix("rope.")
        if name != key and name not in _HONOURED and value != _NEUTRAL.get(name):
            raise settings.error(f"{key} is not supported; got {value!r}.")
    if settings.count("rope.dimension_count", head_dim) != head_dim:
        raise settings.error(f"rope.dimension_count must be the size of a head, {head_dim}.")
    base = settings.number("rope.freq_base", 1e4, above=1)
    kind = settings.one_of("rope.scaling.type", "linear", ("none", "linear", "yarn"))
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    factor = 1.0 if settings.get(key) == 0 else settings.number(key, 1, above=0)
    parameters: dict[str, Any] = {}
    if kind != "none" and factor != 1:
        if divisors is not None:
            raise settings.error(f"{key} together with tensor {divisors.name} is not supported.")
        parameters = {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            context = settings.count("context_length")
            parameters[_CONTEXT] = settings.count("rope.scaling.original_context_length", context)
            for name, usual in (("beta_fast", 32), ("beta_slow", 1)):
                parameters[name] = settings.number(f"rope.scaling.yarn_{name}", usual, above=0)
            if "rope.scaling.yarn_truncate" in settings:
                parameters["truncate"] = settings.flag("rope.scaling.yarn_truncate")
    elif divisors is not None:
        parameters = _from_divisors(divisors, base, head_dim)
    return Scaling(parameters | {"rope_theta": base})


def _from_divisors(tensor: Tensor, base: float, head_dim: int) -> dict[str, Any]:
    """The converter keeps only the effect of Llama 3's scaling, so its settings are fitted."""
    unsupported = ValueError(
        f"{tensor.path}: tensor {tensor.name} is supported only where it holds Llama 3's scaling, "
        f"as {head_dim // 2} float32 numbers."
    )
    if tensor.shape != (head_dim // 2,) or tensor.stored.type != "F32":
        raise unsupported
    stored = np.asarray(tensor.read())
    if not (np.isfinite(stored).all() and (stored >= 1).all()):
        raise unsupported
    divisors = stored.astype(np.float64)
    factor = float(divisors.max())
    if divisors.min() == factor:
        return {"rope_type": "linear", "factor": factor}

    # Between its two limits, `slowed` is linear in the turns. Only the ratios of the limits to
    # the original context matter, so Llama 3's own context serves for any model.
    context, (plain, _) = 8192, frequencies(base, head_dim, None)
    turns, slowed = context * plain / math.tau, (1 - 1 / divisors) / (1 - 1 / factor)
    slopes = np.diff(slowed) / -np.diff(turns)
    steepest = slopes.argmax()
    if not 0 < slopes[steepest] < math.inf:
        raise unsupported
    high = turns[steepest] + slowed[steepest] / slopes[steepest]
    fitted = (high - 1 / slopes[steepest], high)
    for low, high in ((1, 4), fitted) if fitted[0] > 0 else ():
        limits = {"low_freq_factor": float(low), "high_freq_factor": float(high)}
        parameters = {"rope_type": "llama3", "factor": factor, _CONTEXT: context, **limits}
        scaled, _ = frequencies(base, head_dim, Scaling(parameters))
        if np.allclose(plain / scaled, divisors, rtol=2e-5, atol=0):
            return parameters
    raise unsupported
