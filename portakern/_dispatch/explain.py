"""Says which kernel each op in a function gets, and why."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from portakern._dispatch.primitives import call_p, tangent_p
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.sharding import mesh_of
from portakern._dispatch.site import leaves_axes_to_xla, site_for
from portakern.device._detection import platform_of, resolve


@dataclasses.dataclass(frozen=True)
class Record:
    """One call of an op.

    Attributes:
      op: the op's name.
      kernel: the name of the kernel that runs; "xla" is the portable form.
      rejected: why each other kernel does not.
      direction: "forward", "backward" or "tangent".
      platform: the platform that was asked about.
    """

    op: str
    kernel: str
    rejected: dict[str, str]
    direction: str
    platform: str


class Explanation(list[Record]):
    """Records in program order. It prints as a table, with equal records on one line."""

    def __repr__(self) -> str:
        counts = collections.Counter(
            (
                record.op if record.direction == "forward" else f"{record.op} ({record.direction})",
                record.kernel,
                "; ".join(f"{name}: {reason}" for name, reason in record.rejected.items()),
            )
            for record in self
        )
        rows = [("op", "calls", "kernel", "rejected")]
        rows += [(op, str(n), kernel, rejected) for (op, kernel, rejected), n in counts.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Lists the kernel that each op in `fn(*args)` gets. Nothing is compiled or run.

    >>> x, w = jnp.ones((2, 64)), pk.quantize(jnp.ones((64, 16)), "int4")
    >>> pk.explain(pk.matmul, x, w, platform="tpu")[0].kernel
    'xla'

    Args:
      fn: a function that `jax.jit` can trace.
      *args: its arguments; any array may be a `jax.ShapeDtypeStruct`.
      platform: any platform, present on this machine or not. By default, that of the arguments.

    Returns:
      A list of records with `.op`, `.kernel` and `.rejected`, which prints as a table.
    """
    if platform is not None and not isinstance(platform, str):
        raise ValueError(f"platform must be a name such as 'cpu' or 'tpu', got {platform!r}.")
    # A new function, so that the trace is never one that was cached under other kernels.
    traced = jax.make_jaxpr(lambda *inputs: fn(*inputs))(*args)
    arrays = [*jax.tree.leaves(args), *traced.consts]
    shardings = [s for array in arrays if (s := getattr(array, "sharding", None)) is not None]
    equations = list(_equations(traced.jaxpr))
    shardings += [p for e in equations for p in jax.tree.leaves(e.params) if _is_sharding(p)]
    multi_device = any(s.num_devices > 1 for s in shardings)
    platform = {"gpu": "cuda"}.get(name := (platform or _platform(shardings)).lower(), name)

    records = Explanation()
    for equation in equations:
        if equation.primitive not in (call_p, tangent_p):
            continue
        types = [variable.aval for variable in equation.invars]
        mesh = mesh_of(types)
        auto_sharded = multi_device if mesh.empty else leaves_axes_to_xla(mesh, mesh.manual_axes)
        site = site_for(platform, mesh, auto_sharded=auto_sharded)
        decision = equation.params["computation"].decide(site, types)
        kernel, rejected = decision.choice.kernel, decision.choice.rejected
        name = kernel.name if kernel else PORTABLE
        records.append(Record(decision.op, name, rejected, decision.direction, platform))
    return records


def _equations(jaxpr: Any) -> Iterator[Any]:
    from jax.extend.core import jaxprs_in_params  # here, as it imports part of Pallas

    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _is_sharding(value: Any) -> bool:
    return isinstance(value, jax.sharding.Sharding)


def _platform(shardings: list[Any]) -> str:
    for sharding in shardings:
        if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return platform_of(next(iter(sharding.device_set)))
    return platform_of(resolve(None))
