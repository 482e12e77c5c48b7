"""The buffers that each kernel asks Pallas for fit in VMEM, counted apart from its plan."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from tpu.calls import AWKWARD, EXTREME, MODELS, WITH_MODS
from tpu.test_lowering import mesh_of

from portakern._backends.blockwise import sizes
from portakern._backends.tpu import attention, cross_entropy, paged, products
from portakern._backends.tpu.pallas import launch

CALLS = MODELS | AWKWARD | EXTREME
SETTINGS = [("TPU v5", 0), *(("TPU7x", n) for n in range(3))]


def tiled_bytes(shape, dtype):
    """VMEM holds tiles of 128 lanes by 32 bytes."""
    *leading, rows, lanes = 1, 1, *(size for size in shape if size is not None)
    column = math.ceil(rows * jnp.dtype(dtype).itemsize / 32) * 32
    return math.prod(leading) * column * math.ceil(lanes / 128) * 128


# The two chips with the least VMEM, whose matrix units differ. Tuning may pick later settings.
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "chip", "skipped"),
    [(name, *each) for name in CALLS for each in SETTINGS]
    + [(name, *each) for name in WITH_MODS for each in SETTINGS[1:3]],
)
def test_a_calls_buffers_leave_room_for_the_compiler(name, chip, skipped, monkeypatch):
    asked, call = [], (CALLS | WITH_MODS)[name]

    def pallas_call(body, *, out_shape, grid_spec, **_):
        def run(*operands):
            specs = *grid_spec.in_specs, *grid_spec.out_specs
            arrays = *operands[grid_spec.num_scalar_prefetch :], *out_shape
            blocks = zip(specs, arrays, strict=True)
            held = [2 * tiled_bytes(s.block_shape, a.dtype) for s, a in blocks if s.block_shape]
            held += [tiled_bytes(each.shape, each.dtype) for each in grid_spec.scratch_shapes]
            asked.append(sum(held))
            return [jnp.zeros(each.shape, each.dtype) for each in out_shape]

        return run

    def later_settings(candidates):
        found = sizes.distinct(candidates)
        return found[skipped:] or found

    for module in (attention, cross_entropy, paged, products):
        monkeypatch.setattr(module, "distinct", later_settings)
    monkeypatch.setattr(pl, "pallas_call", pallas_call)
    monkeypatch.setattr(launch, "only_tpu", lambda call, *operands: call(*operands))
    jax.clear_caches()
    try:
        with jax.sharding.use_abstract_mesh(mesh_of(chip)):
            traced = jax.jit(lambda arrays: call(arrays)).trace(call.arrays)
            traced.lower(lowering_platforms=("tpu",))
    finally:
        jax.clear_caches()  # They hold the stand-in.
    assert len(asked) >= len(call.kernels)
    assert max(asked) <= 40 << 20  # of the 56 MiB that a kernel may use
