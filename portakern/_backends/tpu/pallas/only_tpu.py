"""Keeps a kernel from being lowered for the other platforms of an exported module.

jax 0.10.2 lowers a `pallas_call` for all of them, even in the TPU's branch, and fails.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from portakern._compat import Primitive

_only_tpu_p = Primitive("portakern_only_tpu")
_only_tpu_p.multiple_results = True
_only_tpu_p.def_abstract_eval(lambda *_, jaxpr: [out.aval for out in jaxpr.outvars])


def only_tpu(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, which gives a list of arrays."""
    if jax.__version_info__ >= (0, 12):
        return function(*arrays)
    traced = jax.make_jaxpr(function)(*arrays)
    return _only_tpu_p.bind(*traced.consts, *arrays, jaxpr=traced.jaxpr)


def _lower(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    def run(*values: Any) -> Any:
        first = len(jaxpr.constvars)
        return jax.core.eval_jaxpr(jaxpr, values[:first], *values[first:])

    if len(ctx.module_context.platforms) > 1:
        module = ctx.module_context.replace(platforms=("tpu",))
        ctx = ctx.replace(module_context=module, platforms=None)
    return mlir.lower_fun(run)(ctx, *operands)


mlir.register_lowering(_only_tpu_p, _lower)
