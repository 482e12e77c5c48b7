"""`pk.accelerate`."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax

from portakern._dispatch import inside
from portakern._ops.matmul.rounding import check_compute_format
from portakern._quant import QuantizedArray
from portakern._quant.inputs import check_input_format
from portakern._rewrite import formats
from portakern._rewrite.arguments import Traced, trace
from portakern._rewrite.graph import Role, is_literal, opened
from portakern._rewrite.quantized.run import WithQuantized
from portakern._rewrite.report import Report
from portakern._rewrite.walk import DERIVATIVE, Rewritten

# By jaxpr and then by the other parameters of its `jit`. A jaxpr holds what its function captured.
_Compiled = MutableMapping[Any, dict[Any, Callable[..., Any]]]


class _Formats(NamedTuple):
    input_format: str | None
    compute_format: str | None


def accelerate(
    fn: Callable[..., Any], *, input_format: str | None = None, compute_format: str | None = None
) -> Any:
    """`fn`, with portakern's ops in place of the code that computes the same.

    Values and gradients are those of `fn`, to rounding, and what is in doubt stays as it is. Apply
    `jax.grad` and `jax.jit` to the result.

    >>> fast = pk.accelerate(lambda w, x: jnp.einsum("td,dnh->tnh", x, w))
    >>> w, x = jnp.ones((8, 2, 4)), jnp.ones((3, 8))
    >>> fast(w, x).shape, [finding.op for finding in fast.report(w, x).changed]
    ((3, 2, 4), ['matmul'])

    Args:
      fn: a function or a callable module that `jax.jit` could trace. Only its array arguments are
        traced. Changes to the NNX objects among them are kept.
      input_format: as in `matmul`, for the products with a `QuantizedArray`.
      compute_format: "bfloat16", "int8" or "fp8" rounds the products' operands, in the gradient
        too. A product that would be no faster for it gets a wider one, and the report says which.

    Returns:
      A function with the signature of `fn`. Its `report` takes the same arguments, runs nothing,
      and returns a printable report whose `.changed` and `.left` list what was done, or why not.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function, got {type(fn).__name__}.")
    check_input_format(input_format)
    check_compute_format(compute_format)
    asked = _Formats(input_format, compute_format)
    compiled: _Compiled = weakref.WeakKeyDictionary()

    # Not its attributes: those of a jitted function or a module would bypass the rewrite.
    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        traced = trace(fn, args, kwargs)
        equations = opened(traced.jaxpr).eqns
        if len(equations) == 1 and equations[0].primitive.name == "jit":
            return traced.finish(_run_jitted(traced, asked, compiled))
        return traced.finish(_run(traced, asked))

    def report(*args: Any, **kwargs: Any) -> Report:
        traced = trace(fn, args, kwargs)
        rewritten = _rewritten(traced, compute_format)
        found = rewritten.report()
        found.left.extend(WithQuantized(rewritten, input_format).findings(*traced.leaves))
        return found

    accelerated.report = report  # type: ignore[attr-defined]
    return accelerated


def _rewritten(traced: Traced, compute_format: str | None) -> Rewritten:
    roles = [
        Role.QUANTIZED if isinstance(x, QuantizedArray) else Role.STORED for x in traced.leaves
    ]
    with _on_the_device_of(traced.leaves), inside.holding(formats.asked, compute_format):
        return Rewritten.of(traced.jaxpr, roles)


def _run(traced: Traced, asked: _Formats) -> list[Any]:
    rewritten = _rewritten(traced, asked.compute_format)
    if rewritten.is_only_derivative:
        warnings.warn(f"pk.accelerate changed nothing in the function: {DERIVATIVE}.", stacklevel=3)
    with _on_the_device_of(traced.leaves):
        return WithQuantized(rewritten, asked.input_format)(*traced.leaves)


def _on_the_device_of(leaves: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """Outside `jit`, host data would otherwise be arranged on the default device, then copied."""
    arrays = [x for x in jax.tree.leaves(leaves) if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return contextlib.nullcontext()
    devices = {device for x in arrays if x.committed for device in x.devices()}
    return jax.default_device(*devices) if len(devices) == 1 else contextlib.nullcontext()


def _run_jitted(traced: Traced, asked: _Formats, compiled: _Compiled) -> list[Any]:
    """A function that was jitted stays so: it is rewritten and compiled once for each trace."""
    jaxpr = opened(traced.jaxpr)
    (call,) = jaxpr.eqns
    arrays = dict(zip(jaxpr.constvars, traced.jaxpr.consts, strict=True))
    arrays.update(zip(jaxpr.invars, traced.leaves, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if is_literal(atom) else arrays[atom] for atom in atoms]

    params, primitive = dict(call.params), call.primitive
    body = weakref.ref(params.pop("jaxpr"))
    programs, key = compiled.setdefault(body(), {}), tuple(params.items())

    def original(*operands: Any) -> Any:
        return primitive.bind(*operands, jaxpr=body(), **params)

    if key not in programs:
        programs[key] = jax.jit(
            lambda *operands: _run(trace(original, operands, {}), asked),
            donate_argnums=[i for i, given in enumerate(params["donated_invars"]) if given],
            compiler_options=dict(params["compiler_options_kvs"]) or None,
        )
    arrays.update(zip(call.outvars, programs[key](*read(call.invars)), strict=True))
    return read(jaxpr.outvars)
