"""Reads compiled programs, compares trees of arrays, and undoes a test's registrations."""

import contextlib
import re

import jax
import numpy as np

from portakern._dispatch import registry

# These only make the machine code slower, and generating it takes most of the tests' time.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
QUICK["xla_cpu_parallel_codegen_split_count"] = 1
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile(QUICK)


def native_calls(text):
    """The native kernels that HLO or StableHLO calls, in order."""
    return re.findall(r'(?:custom_call_target="|custom_call @)(portakern_\w+)', text)


def assert_close(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = max(np.abs(np.asarray(b)).max(initial=0), 1)
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * scale, equal_nan=False)


@contextlib.contextmanager
def restoring_registry():
    """Takes back the ops and the kernels that are added in the block."""
    ops, kernels = registry.ops(), list(registry._registered)
    try:
        yield
    finally:
        registry._ops.clear()
        registry._ops.update(ops)
        if registry._registered != kernels:
            registry._registered[:] = kernels
            jax.clear_caches()
