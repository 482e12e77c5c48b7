"""One call of an op: runs the chosen kernel, and its backward, by the contract of `register`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from portakern._dispatch import inside, registry
from portakern._dispatch.choice import Choice, choose
from portakern._dispatch.leaves import is_quantized
from portakern._dispatch.names import sums_over
from portakern._dispatch.op import Axes, Call, Op, Site
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.rules import stand_in
from portakern._dispatch.rules.computation import (
    Arrays,
    Computation,
    Decision,
    Indices,
    Types,
    autodiff,
    bare,
)
from portakern._dispatch.rules.splits import Splits
from portakern._dispatch.settings import Settings
from portakern._dispatch.tuning import autotune, verification
from portakern._plugins import Kernel
from portakern._quant import QuantizedArray


@dataclasses.dataclass(frozen=True)
class Forward(Computation):
    """Holds copies of the contexts in force at the call: they are gone by lowering time."""

    op: Op
    tree: Any  # of the array arguments, a dict by name
    static: tuple[tuple[str, Any], ...]
    set_options: tuple[str, ...]
    required: str | None
    preferred: str | None
    precision: str | None
    with_residual: bool = False
    differentiated: bool = False

    def arguments(self, args: Arrays) -> dict[str, Any]:
        arguments = {**self.op.options, **dict(self.static), **self.tree.unflatten(args)}
        if self.with_residual and self.op.residual_option:
            arguments[self.op.residual_option] = True
        return arguments

    def _values(self, args: Arrays) -> dict[str, Any]:
        return self.op.localise(**self.arguments(args))

    def _with_float_scales(self, args: Arrays) -> tuple["Forward", Arrays]:
        """The call as a kernel without `compact_scales` takes it."""
        plain = jax.tree.map(
            lambda x: x._with_float_scales() if is_quantized(x) else x,
            self.tree.unflatten(args),
            is_leaf=is_quantized,
        )
        args, tree = jax.tree.flatten(plain)
        return dataclasses.replace(self, tree=tree), args

    def define(self, args: Arrays) -> Arrays:
        return self._portable(None, args)

    def _portable(self, site: Site | None, args: Arrays) -> Arrays:
        with self._context(site):
            return jax.tree.leaves(self.op.portable(**self._values(args)))

    def result_types(self, types: Types) -> Types:
        return jax.tree.leaves(self.op.result_types(**self.arguments(types)))

    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        named, results = self.op.axes(**self.arguments(types))
        operands: list[Axes] = []
        # Packing hides some of a weight's dimensions, which then stay whole in every operand.
        hidden: set[str | None] = set()
        for name, value in self.tree.unflatten(types).items():
            if isinstance(value, QuantizedArray):
                whole = named.get(name, (None,) * value.ndim)
                leaves = value._leaf_axes(whole)
                operands += leaves
                hidden |= set(whole) - set(leaves[0])
            elif isinstance(named.get(name), list):
                operands += named[name]
            else:
                operands += [
                    named.get(name, (None,) * leaf.ndim) for leaf in jax.tree.leaves(value)
                ]
        kept = {name for axes in operands for name in axes} - hidden

        def keep(axes: Axes) -> Axes:
            return tuple(name if name in kept else None for name in axes)

        return list(map(keep, operands)), list(map(keep, results))

    def on_shard(self, splits: Splits, types: Types) -> Computation:
        return self.op.on_shard(self, splits, self.arguments(types)) if self.op.on_shard else self

    def decide(self, site: Site, types: Types) -> Decision:
        held = [*map(bare, types)]
        plain, types = self._with_float_scales(held)
        # Kernels judge the user's call, whether or not a gradient is taken of it.
        arguments = dataclasses.replace(plain, with_residual=False).arguments(types)
        call = Call(
            self.op.name,
            tuple(arguments[name] for name in self.op.arrays),
            {name: arguments[name] for name in self.op.options},
            site.platform,
            site.chip,
            self.precision,
        )
        objection = None if self.required else self.op.auto_sharding_objection
        prove = functools.partial(self.op.prove, plain, types)
        lowered = autotune.Lowered(
            self.op,
            call,
            site,
            self.set_options,
            self.differentiated,
            functools.partial(stand_in.work_of, self, held),
            functools.partial(stand_in.race_for, self, held, site, jax.config.jax_enable_x64),
        )
        choice = choose(
            self.op,
            call,
            self.set_options,
            required=self.required,
            preferred=self.preferred,
            obstacle=site.obstacle or (objection if site.auto_sharded else None),
            standing=lambda kernel: verification.standing(kernel, call, self.set_options, prove),
            timings=functools.partial(autotune.timings, lowered),
        )
        return Decision(self.op.name, "forward", choice)

    def run(self, site: Site, args: Arrays) -> Arrays:
        choice = self.decide(site, args).choice
        if (kernel := choice.kernel) is None:
            return self._portable(site, args)
        with self._context():
            results = jax.tree.leaves(self._invoke(kernel, kernel.forward, choice.settings, args))
        if self.with_residual and self.op.residual_option not in kernel.options:
            results += self.define(args)[1:]
        self._check_types(kernel, "forward", results, self.result_types(args))
        return results

    @property
    def backward(self) -> Callable[..., Mapping[str, Any]] | None:
        return self.op.backward if self.op.backward_option in (None, *self.set_options) else None

    def saving(self) -> Computation | None:
        if self.backward or any(kernel.backward for _, kernel in registry.kernels(self.op)):
            with_residual = self.op.residual_option is not None
            return dataclasses.replace(self, with_residual=with_residual, differentiated=True)
        return None

    def saves_products(self) -> bool:
        return self.op.saves_products

    def decide_backward(self, site: Site, types: Types) -> Decision:
        choice = (self.saving() or self).decide(site, types).choice
        if choice.kernel and not choice.kernel.backward:
            choice = Choice(None, {**choice.rejected, choice.kernel.name: "it has no backward"})
        return Decision(self.op.name, "backward", choice)

    def _own_saved(self, site: Site, args: Arrays, saved: Arrays) -> Arrays:
        """XLA hands a shard the sum over all of them, so it computes its own part again.

        XLA then drops that work unless the backward kernel reads it.
        """
        saving = self.saving() or self
        if site.is_auto_shard and sums_over(*saving.axes(args)):
            return saving.run(site, args)
        return saved

    def pull_back(
        self, site: Site, wrt: Indices, args: Arrays, saved: Arrays, cotangents: Arrays
    ) -> Arrays:
        if not saved:
            return autodiff(self, wrt, args, cotangents)
        saved = self._own_saved(site, args, saved)
        # Gradients go by argument; one inside a QuantizedArray is left to autodiff.
        places = {
            name: jax.tree.leaves(indices)
            for name, indices in self.tree.unflatten(range(len(args))).items()
            if not any(map(is_quantized, jax.tree.leaves(indices, is_quantized)))
        }
        wanted = {name for name, indices in places.items() if set(indices) & set(wrt)}
        cotangent = self._cotangent(args, cotangents)
        found: dict[str, Any] = {}
        choice = self.decide_backward(site, args).choice
        kernel = choice.kernel
        if kernel is not None:
            flags = self.tree.unflatten(i in wrt for i in range(len(args)))
            with self._context(), inside.holding(inside.wanted, flags):
                found = self._kernel_gradients(
                    kernel, choice.settings, args, tuple(saved), cotangent
                )
        if self.backward and (rest := wanted - found.keys()):
            with self._context(site):
                arguments = self._values(args)
                found = {**self.backward(cotangent, tuple(saved), rest, **arguments), **found}
        gradients: dict[int, Any] = {}
        for name in wanted & found.keys():
            leaves = jax.tree.leaves(found[name])
            if kernel is not None and len(leaves) != len(places[name]):
                self._check_types(kernel, "backward", leaves, [args[i] for i in places[name]])
            gradients.update(zip(places[name], leaves, strict=True))
        if missing := tuple(i for i in wrt if i not in gradients):
            gradients.update(zip(missing, autodiff(self, missing, args, cotangents), strict=True))
        results = [gradients[i] for i in wrt]
        if kernel is not None:
            self._check_types(kernel, "backward", results, [args[i] for i in wrt])
        return results

    def _cotangent(self, types: Types, cotangents: Arrays) -> Any:
        """In the form of the op's result. Residuals have none."""
        if self.op.residual_option or len(cotangents) == 1:
            return cotangents[0]
        results = self.op.result_types(**self.arguments(types))
        return jax.tree.unflatten(jax.tree.structure(results), cotangents)

    def _kernel_gradients(
        self,
        kernel: Kernel,
        settings: Settings,
        args: Arrays,
        saved: tuple[Any, ...],
        cotangent: Any,
    ) -> dict[str, Any]:
        returned = self._invoke(kernel, kernel.backward, settings, args, cotangent, saved)
        gradients = returned if isinstance(returned, tuple | list) else (returned,)
        options = (name for name in kernel.options if name in self.op.differentiable_options)
        names = (*self.op.arrays, *options)
        if len(gradients) > len(names):
            raise ValueError(
                f"backward of the {self.op.name} kernel {kernel.name!r} returned {len(gradients)} "
                f"gradients, but the op needs those of {', '.join(names)}."
            )
        named = zip(names, gradients, strict=False)
        return {name: gradient for name, gradient in named if gradient is not None}

    def _invoke(
        self, kernel: Kernel, function: Any, settings: Settings, args: Arrays, *first: Any
    ) -> Any:
        call, args = (self, args) if kernel.compact_scales else self._with_float_scales(args)
        arguments: Mapping[str, Any] = call._values(args)
        arrays = (arguments[name] for name in self.op.arrays)
        options = {name: arguments[name] for name in kernel.options}
        return function(*first, *arrays, **options, **settings)

    def _check_types(self, kernel: Kernel, role: str, got: Arrays, expected: Types) -> None:
        def describe(types: Types) -> str:
            return ", ".join(
                f"{t.dtype}{list(t.shape)}" if hasattr(t, "dtype") else type(t).__name__
                for t in types
            )

        if describe(got) != (wanted := describe(expected)):
            raise ValueError(
                f"{role} of the {self.op.name} kernel {kernel.name!r} returned ({describe(got)}), "
                f"but the op needs ({wanted})."
            )

    def has_parts(self, site: Site) -> bool:
        """Whether other ops' kernels may run inside the portable form."""
        if PORTABLE in (self.required, self.preferred):
            return False
        return self.op.composite and not (site.auto_sharded and self.op.auto_sharding_objection)

    @contextlib.contextmanager
    def _context(self, site: Site | None = None) -> Iterator[None]:
        """An op that a kernel or a portable form calls inherits this call's contexts."""
        with (
            inside.holding(inside.site, site if site and self.has_parts(site) else None),
            registry.preference(PORTABLE if self.required == PORTABLE else self.preferred),
            jax.default_matmul_precision(self.precision),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield
