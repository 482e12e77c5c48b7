"""What dispatch knows about an op, and about one call of it."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

# One entry a dimension. The op treats a named dimension's slices independently, so it may be
# sharded; dimensions of one name go together. A result that lacks one of the operands' names is a
# sum over that dimension. A vmapped axis can be folded into one that all the results have.
# `names.Name` says more about a dimension.
Axes = tuple[str | None, ...]
BATCH, MAPPED, HEADS = "batch", "mapped", "heads"

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def leading_axes(count: int) -> Axes:
    """Names for the `...` of a shape such as [..., K]."""
    return tuple(f"{BATCH}{i or ''}" for i in range(count))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op(Generic[Parameters, Returned]):
    """An op, as `portakern.op` returns it. It is called like a function.

    Only `name`, `arrays` and `options` are public. The fields from `portable` to `localise` take
    all of the op's arguments by name.

    Attributes:
      name: what `explain`, `register` and the commands call it.
      arrays: the required arguments, in the order that kernels get them.
      options: the other arguments, with their defaults.
      interface: what a call runs: it checks the arguments and dispatches.
      portable: the portable form. It must be differentiable to any order.
      result_types: the types of the results, as a list or as the pytree that the op returns.
      axes: the `Axes` of each array argument that has named ones, and of each result. A list
        gives each of an argument's leaves its own.
      backward: a leaner gradient than autodiff finds. It takes the cotangent, `saved` and the
        names of the arguments to differentiate in, and gives their gradients by name.
      backward_option: an option without which a call does not use `backward`.
      differentiable_options: the options that can have a gradient.
      residual_option: an option which, when True, makes the op return a flat tuple of the result
        and then its residuals. `result_types` and `axes` then cover those too.
      localise: turns the arguments into those of one shard's own call. It takes out any array
        that the op passed only to tell a shard where it lies.
      fold: makes one call of vmapped ones, where `axes` cannot. It also takes, first, the names of
        the arguments that have a leading axis of examples. It gives the arguments to replace and a
        function that makes the examples' results of that call's, all linear; or None if it cannot.
      on_shard: gives the `Computation` that a shard runs, where that is not the call itself. It
        takes the call, its `Splits`, and a dict of the whole arguments' types.
      auto_sharding_objection: why the portable form, which XLA can split in more ways than `axes`
        names, is preferred under automatic sharding.
      composite: whether the portable form and `backward` may hand work to other ops.
      saves_products: whether a checkpoint policy that saves products saves its results and its
        residuals.
      kind: takes a `Call`, and gives what sets it apart for tuning, beyond its dtype and format.
        Under "rows" is its size, where that is not the first array's count of rows.
      work: a call's multiply-adds, where they are many more than its operands' elements.
      stand_in: gives the arguments, by name, that random values would not suit in a race: a
        value to broadcast, a function of the random ones, or None to leave the option out. Without
        it, a call that has integers is not raced.
      cases: gives the calls that kernels are checked on.
      probes: takes a model's sizes and a dtype, and gives the calls that kernels are timed on.
      prove: tries a kernel on cases like a call's. It is a field because the cases lie above
        dispatch, whose ops they call.
    """

    name: str
    arrays: tuple[str, ...]
    options: Mapping[str, Any]
    interface: Callable[Parameters, Returned]
    portable: Callable[..., Any]
    result_types: Callable[..., Any]
    axes: Callable[..., tuple[Mapping[str, Any], Sequence[Axes]]]
    cases: Callable[[], Iterable[Any]]
    probes: Callable[..., Iterable[Any]] | None
    prove: Callable[..., Any]
    backward: Callable[..., Mapping[str, Any]] | None = None
    differentiable_options: tuple[str, ...] = ()
    residual_option: str | None = None
    localise: Callable[..., dict[str, Any]] = dict
    fold: Callable[..., Any] | None = None
    on_shard: Callable[..., Any] | None = None
    auto_sharding_objection: str | None = None
    composite: bool = False
    kind: "Callable[[Call], Mapping[str, Any]] | None" = None
    saves_products: bool = False
    backward_option: str | None = None
    work: Callable[..., int] | None = None
    stand_in: Callable[..., Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        # So that `help`, `inspect` and `jax.jit` see the function. A frozen class refuses setattr.
        shared = (name for name in functools.WRAPPER_ASSIGNMENTS if hasattr(self.interface, name))
        vars(self).update({name: getattr(self.interface, name) for name in shared})
        vars(self).update(__name__=self.name, __wrapped__=self.interface)

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        return self.interface(*args, **kwargs)

    def __reduce__(self) -> Any:
        """By reference, as a function is. Importing its module defines it."""
        return _defined_in, (self.__module__, self.name)

    def __deepcopy__(self, memo: Any) -> "Op[Parameters, Returned]":
        return self

    def __repr__(self) -> str:
        return self.name


# Every op by name. The registry fills it.
OPS: dict[str, Op] = {}


def _defined_in(module: str, name: str) -> Op:
    importlib.import_module(module)
    return OPS[name]


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a program is being lowered for."""

    platform: str
    chip: str | None
    # True where XLA, and not `shard_map`, will split the call among devices.
    auto_sharded: bool = False
    # A reason that rules out every kernel.
    obstacle: str | None = None
    # True for the shard that XLA has then given to one device.
    is_auto_shard: bool = False


@dataclasses.dataclass(frozen=True)
class Call:
    """What a kernel's `supports` sees. Arrays are given as `jax.ShapeDtypeStruct`s.

    Attributes:
      op: the op's name.
      arrays: the required arguments. A quantized one is a `QuantizedArray` of types.
      options: every other argument of the op, with its default where the call sets none.
      platform: the platform that the program is lowered for.
      chip: the device kind, such as "NVIDIA H100 80GB HBM3", or None if it is not known.
      precision: the `jax.default_matmul_precision` in force, or None.
    """

    op: str
    arrays: tuple[Any, ...]
    options: Mapping[str, Any]
    platform: str
    chip: str | None
    precision: str | None
