"""The variants of the `cuda` kernels at Llama-8B's and Mixtral's shapes, and what they compile."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
from cuda import calls
from cuda.calls import ints, of
from cuda.chips import lowered_for

import portakern as pk
from portakern._backends.cuda import nvrtc
from portakern._backends.cuda.nvrtc import compiler
from portakern._dispatch import registry
from portakern.extend import ACTIVATIONS, FORMATS

_SQUARE, _NARROW, _UP, _DOWN = (4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)
_SHAPES = (_SQUARE, _NARROW, _UP, _DOWN, (4096, 128256))


def _with(call, **arguments):
    return dataclasses.replace(call, arguments=call.arguments | arguments)


def _decode(batch, queries, size=128, **options):
    shape = (batch, queries, 8192, 32, 8, size)
    return calls.attention(shape, (), is_causal=True, query_offset=ints(batch), **options)


def _paged(rows, stored):
    leaves = [of(4096, 16, 8, 128, dtype=stored)] * 2 + [of(4096, 16, 8, 1, dtype="float32")] * 2
    arrays = {"query": of(rows, 32, 128), "cache": pk.PagedCache(*leaves), "lengths": ints(32)}
    arrays |= {"page_table": ints(32, 512), "query_lengths": ints(32)}
    return calls.Call("paged_attention", arrays, ())


CALLS = {
    "paged_int8_step": _paged(32, "int8"),
    "paged_fp8_prompts": _paged(256, "uint8"),
    **{name: calls.matmul(1, _SHAPES[i % 5], name) for i, name in enumerate(FORMATS)},
    "narrow_nvfp4_8_rows": calls.matmul(8, _NARROW, "nvfp4"),
    "zero_points_16_rows": calls.matmul(16, _DOWN, "int4", 128, "zero_points"),
    "offsets_32_rows": calls.matmul(32, _SQUARE, "int4", 32, "offsets"),
    "int7_24_rows": calls.matmul(24, _UP, "int7"),
    **{name: _with(calls.gated_mlp(1, *_UP, "int4"), activation=name) for name in ACTIVATIONS},
    "experts_up": calls.ragged_dot(2, (8, *_UP), "int4"),
    "experts_down": calls.ragged_dot(64, (8, *_DOWN), "mxfp4"),
    "decode": _decode(1, 1),
    "decode_every_option": _decode(
        64,
        4,
        local_window_size=4096,
        query_seq_lengths=ints(64),
        key_value_seq_lengths=ints(64),
        logits_soft_cap=50.0,
        sinks=of(32),
        return_residual=True,
    ),
}
# These need only compile. The first runs out of registers before Hopper.
AWKWARD = {
    "heads_of_256": _decode(64, 1, 256),
    "heads_of_8": _decode(1, 8, 8),
    "float32_rows": _with(calls.matmul(32, (333, 257), "int8", 48), x=of(32, 333, dtype="float32")),
    "many_experts": calls.ragged_dot(45, (300, 150, 45), "fp6"),
}


def in_dtype(call, dtype):
    """The call with other activations."""

    def changed(value):
        is_half = isinstance(value, jax.ShapeDtypeStruct) and value.dtype == jnp.bfloat16
        return of(*value.shape, dtype=dtype) if is_half else value

    return _with(call, **{name: changed(value) for name, value in call.arguments.items()})


@contextlib.contextmanager
def collecting():
    """Gives the programs and targets that lowering asks for, and compiles none."""
    asked = []
    with mock.patch.object(compiler, "binary", lambda *pair: asked.append(pair) or b""):
        yield asked


def programs(call, chip, candidate):
    """What the call compiles with one of the settings that `portakern tune` tries."""

    def with_setting(kernel):
        def configure(call):
            offered = kernel.configure(call)
            return [offered[candidate % len(offered)]]

        return "cuda", dataclasses.replace(kernel, name=name, configure=configure)

    name = f"cuda's setting {candidate}"
    kernels = list(map(with_setting, nvrtc.KERNELS))
    with mock.patch.object(registry, "_registered", kernels), collecting() as asked:
        lowered_for(chip, *call.build(name))
    return asked
