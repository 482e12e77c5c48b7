"""Says which kernel each op in a function gets, and why."""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from portakern import _compat
from portakern._dispatch import inside
from portakern._dispatch.op import Site
from portakern._dispatch.primitives import call_p, tangent_p
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.rules.computation import Computation, Decision, Types, bare
from portakern._dispatch.rules.rewritten import call_of
from portakern._dispatch.sharding.estimate import Argument, estimate
from portakern._dispatch.sharding.shards import mesh_of
from portakern._dispatch.site import site_for
from portakern._dispatch.sizes import sized_for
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
      settings: those that the kernel gets from its `configure`.
      verification: for a kernel with `verify=True`, "verified" or why it was not.
      inside: the op whose portable form makes this call, if any.
      times: the seconds that each kernel took with its settings, in a race or in `portakern tune`.
        A large call is timed on a part of it.
    """

    op: str
    kernel: str
    rejected: dict[str, str]
    direction: str
    platform: str
    settings: dict[str, Any]
    verification: str | None = None
    inside: str | None = None
    times: dict[str, float] = dataclasses.field(default_factory=dict)


class Explanation(list[Record]):
    """Records in program order. It prints as a table, with equal records on one line."""

    def __repr__(self) -> str:
        counts = collections.Counter(
            (
                record.op
                + (f" in {record.inside}" if record.inside else "")
                + (f" ({record.direction})" if record.direction != "forward" else ""),
                " ".join([record.kernel, *(f"{k}={v}" for k, v in record.settings.items())])
                + (f" ({record.verification})" if record.verification else ""),
                "; ".join(f"{name}: {reason}" for name, reason in record.rejected.items()),
                ", ".join(f"{name} {taken * 1e3:.3g}" for name, taken in record.times.items()),
            )
            for record in self
        )
        is_timed = any(record.times for record in self)
        rows: list[tuple[str, ...]] = [("op", "calls", "kernel", "rejected", "ms" * is_timed)]
        rows += [(op, str(count), *rest) for (op, *rest), count in counts.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(
    fn: Callable[..., Any], *args: Any, platform: str | None = None, chip: str | None = None
) -> Explanation:
    """Lists the kernel that each op in `fn(*args)` gets. `fn` is not compiled or run.

    For a device that is here, kernels are verified and raced as they would be at first use.

    >>> x, w = jnp.ones((2, 64)), pk.quantize(jnp.ones((64, 16)), "int4")
    >>> pk.explain(pk.matmul, x, w, platform="rocm")[0].kernel
    'xla'

    Args:
      fn: a function that `jax.jit` can trace, or a Flax module or its method. The module is left
        as it was.
      *args: its arguments; any array may be a `jax.ShapeDtypeStruct`.
      platform: any platform, present on this machine or not. By default, that of the arguments.
      chip: a device kind, such as "TPU v5 lite". By default, the one that `assume_chips` names,
        that of the abstract mesh's device, or else that of a local device of the platform.

    Returns:
      A list of records with `.op`, `.kernel` and `.rejected`, which prints as a table.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function, got {type(fn).__name__}.")
    if platform is not None and not (isinstance(platform, str) and platform):
        raise ValueError(f"platform must be a name such as 'cpu' or 'tpu', got {platform!r}.")
    if chip is not None and not (isinstance(chip, str) and chip):
        raise ValueError(f"chip must be a device kind such as 'TPU v5 lite', got {chip!r}.")
    records = Explanation()
    for where, decision, outer in decisions(fn, args, platform, chip):
        choice, direction = decision.choice, decision.direction
        name, settings = choice.kernel.name if choice.kernel else PORTABLE, dict(choice.settings)
        details = direction, where, settings, choice.verification, outer, dict(choice.times)
        records.append(Record(decision.op, name, choice.rejected, *details))
    return records


def decisions(
    fn: Callable[..., Any], args: tuple[Any, ...], platform: str | None, chip: str | None
) -> Iterator[tuple[str, Decision, str | None]]:
    """For each call of an op: the platform, what lowering would decide, and the op it is in."""
    traced, inputs = _trace(fn, args)
    placed = [getattr(array, "sharding", None) for array in (*inputs, *traced.consts)]
    placed += [p for e in _equations(traced.jaxpr) for p in jax.tree.leaves(e.params)]
    placed += [jax.sharding.get_abstract_mesh()]
    shardings = [s for s in placed if isinstance(s, jax.sharding.Sharding)]
    meshes = [m for m in placed if isinstance(m, jax.sharding.Mesh | jax.sharding.AbstractMesh)]
    devices = max([s.num_devices for s in shardings] + [mesh.size for mesh in meshes])
    platform = {"gpu": "cuda"}.get(name := (platform or _platform(shardings)).lower(), name)

    arguments = list(_sharded_arguments(traced.jaxpr, inputs)) if devices > 1 else []

    def decided(
        computation: Computation, site: Site, types: Types, mesh: Any, outer: str | None
    ) -> Iterator[tuple[str, Decision, str | None]]:
        if site.auto_sharded and not (site.obstacle or _compat.takes_partitioners(site.platform)):
            named = (s.mesh for s in shardings if isinstance(s, jax.NamedSharding))
            mesh = next((each for each in (mesh, *named) if not each.empty), mesh)
            site = estimate(computation, site, types, mesh, arguments)[0]
        yield site.platform, (decision := computation.choose(site, types)), outer
        if decision.choice.kernel is None:
            for part, operands in _parts(computation, site, types):
                yield from decided(part, site, operands, mesh, decision.op)

    for computation, types in _calls(traced.jaxpr, platform):
        mesh = mesh_of(types)
        site = site_for(platform, mesh, mesh.manual_axes, max(devices, mesh.size))
        site = dataclasses.replace(site, chip=chip or site.chip)
        yield from decided(computation, site, types, mesh, None)


def _calls(jaxpr: Any, platform: str) -> Iterator[tuple[Computation, Types]]:
    for equation in _equations(jaxpr, platform):
        if equation.primitive in (call_p, tangent_p):
            yield equation.params["computation"], [variable.aval for variable in equation.invars]


def _parts(computation: Computation, site: Site, types: Types) -> list[tuple[Computation, Types]]:
    """The calls that an op's portable form makes."""
    if not call_of(computation).has_parts(site):
        return []
    with (
        inside.holding(inside.explaining, True),
        sized_for(site.platform),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        traced = jax.make_jaxpr(lambda *args: computation.run(site, args))(*map(bare, types))
    return list(_calls(traced.jaxpr, site.platform))


def _sharded_arguments(jaxpr: Any, inputs: list[Any]) -> Iterator[Argument]:
    """A function that is jitted already may give its arguments shardings of its own."""
    placed = [(array, getattr(array, "sharding", None)) for array in inputs]
    if len(jaxpr.eqns) == 1 and "in_shardings" in (call := jaxpr.eqns[0]).params:
        placed += zip((v.aval for v in call.invars), call.params["in_shardings"], strict=True)
    for array, sharding in placed:
        if isinstance(sharding, jax.NamedSharding):
            yield Argument.of(array.shape, sharding.spec)


def _trace(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """Traces a module's arrays too: they may be abstract, and the call then updates a copy."""
    if inspect.ismethod(fn):
        fn = jax.tree_util.Partial(fn.__func__, fn.__self__)
    leaves, tree = jax.tree.flatten((fn, args))
    own = len(jax.tree.leaves(fn))
    inputs = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))
        or (i >= own and isinstance(leaf, int | float | complex))
    }

    def call(traced: dict[int, Any]) -> Any:
        filled = [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        function, arguments = jax.tree.unflatten(tree, filled)
        return function(*arguments)

    return jax.make_jaxpr(call)(inputs), list(inputs.values())


def _equations(jaxpr: Any, platform: str | None = None) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        inner = list(_compat.jaxprs_in_params(equation.params))
        # Only one branch of a `platform_dependent` is lowered. The default one comes last.
        if platform and (branches := equation.params.get("branches_platforms")):
            taken = (names is None or platform in names for names in branches)
            inner = [branch for branch, flag in zip(inner, taken, strict=True) if flag][:1]
        for nested in inner:
            yield from _equations(nested, platform)


def _platform(shardings: list[Any]) -> str:
    for sharding in shardings:
        if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return platform_of(next(iter(sharding.device_set)))
    return platform_of(resolve(None))
