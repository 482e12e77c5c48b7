"""The FP8 and NVFP4 checkpoints of NVIDIA's ModelOpt."""

import functools

from portakern._checkpoints.quantized import fp8, nvfp4
from portakern._checkpoints.quantized.layer import WHOLE, Block, Scheme
from portakern._checkpoints.settings import Settings

_NVFP4 = functools.partial(nvfp4.packed, part="weight", outer_part="weight_scale_2", divides=False)
_ALGORITHMS: dict[str, Scheme] = {
    "FP8": functools.partial(fp8.packed, block=Block(WHOLE, WHOLE)),
    "FP8_PER_CHANNEL_PER_TOKEN": functools.partial(fp8.packed, block=Block(1, WHOLE)),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def schemes(settings: Settings) -> list[Scheme]:
    if settings.get("quantization"):  # as in hf_quant_config.json
        settings = settings.section("quantization")
    each = [settings]
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = settings.section("quantized_layers")
        each = [layers.section(name) for name in layers.values]
    names = dict.fromkeys(some.one_of("quant_algo", None, _ALGORITHMS) for some in each)
    return [_ALGORITHMS[name] for name in names]
