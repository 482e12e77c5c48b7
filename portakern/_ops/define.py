"""`op`, through which every op is defined."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, overload

from portakern._dispatch.op import Op, Parameters, Returned
from portakern._dispatch.registry import declare
from portakern._ops import plain, signatures


@overload
def op(
    function: Callable[..., Any], *, interface: Callable[Parameters, Returned], **arguments: Any
) -> Op[Parameters, Returned]: ...
@overload
def op(function: Callable[..., Any], **arguments: Any) -> Op: ...
@overload
def op(function: None = None, **arguments: Any) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    axes: Any = None,
    cases: Any = (),
    probes: Any = None,
    **internals: Any,
) -> Any:
    """Makes a JAX function an op, which can have kernels. It is also a decorator.

    >>> @pk.op(axes="(d)->(d)")
    ... def centred(x, *, gain=1.0):
    ...     return gain * (x - x.mean(-1, keepdims=True))
    >>> centred(jnp.array([1.0, 3.0]), gain=2.0, implementation="xla").tolist()
    [-2.0, 2.0]

    Args:
      function: the portable form, which defines the op's meaning. Its positional parameters are the
        op's arrays, and may also get None or a pytree. Its keyword-only ones are the op's options,
        and get hashable values or arrays. It returns an array, or a pytree of them.
      name: by default the function's. A module may define a name again, which gives a new op.
      axes: which dimensions the op treats independently, so that they can stay sharded, written
        as for `jax.numpy.vectorize`: in "(k),(k,n)->(n)", those before the listed ones. A star
        frees a listed one too, as in "(k),(k,*n)->(*n)", and a result that lacks a starred
        dimension is a sum over it. By default there are none.
      cases: small calls for `portakern check`, each a tuple of the arrays or a dict of arguments
        by name. A `jax.ShapeDtypeStruct` stands for random values. A function that returns the
        calls, or the "module:name" of either, is left alone until they are needed.
      probes: calls for `portakern tune` to time, given likewise. By default, the cases.
      **internals: further fields of `Op`, for a built-in op that checks its own arguments. They
        are not public.

    Returns:
      An `Op`, which is called as `function` is, and also takes `implementation`.
    """
    if function is None:
        return functools.partial(op, name=name, axes=axes, cases=cases, probes=probes, **internals)
    if not callable(function):
        raise ValueError(f"function must be a function, got {function!r}. Give a name as name=.")
    name = getattr(function, "__name__", None) if name is None else name
    if not isinstance(name, str) or not name or name == "<lambda>" or name.split() != [name]:
        raise ValueError(f"name must be one word, such as name='swish'; got {name!r}.")
    fields: dict[str, Any] = internals | {
        "cases": _on_demand("cases", cases),
        "probes": None if probes is None else _on_demand("probes", probes),
        "prove": _prove,
    }
    if internals and "interface" not in internals:
        raise TypeError(f"op() got an unexpected keyword argument {next(iter(internals))!r}")
    signature = inspect.signature(function)
    if "options" not in fields:
        fields["arrays"], fields["options"] = _parameters(name, signature)
    if internals:
        fields = {"stand_in": lambda **_: {}} | fields | {"portable": function, "axes": axes}
    else:
        named = signatures.parse(name, axes, fields["arrays"])
        fields |= plain.fields(name, function, signature, named, lambda: defined)
    defined: Op = Op(name, **fields)
    return declare(defined)


def _parameters(name: str, signature: inspect.Signature) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The op's arrays, and its options with their defaults."""
    arrays, options = [], {}
    for each in signature.parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise ValueError(f"{name} must name each of its parameters, but it takes {each}.")
        if each.name == "implementation":
            raise ValueError(f"{name} cannot have a parameter implementation: every op gains one.")
        if each.kind == each.KEYWORD_ONLY:
            plain.check_hashable(each.name, each.default)
            options[each.name] = each.default
        else:
            arrays.append(each.name)
    if not arrays:
        raise ValueError(f"{name} must take an array, as a positional parameter.")
    return tuple(arrays), options


def _prove(*arguments: Any) -> Any:
    from portakern._trials import proof  # Most programs never need the cases.

    return proof.prove(*arguments)


def _on_demand(argument: str, given: Any) -> Callable[..., Iterable[Any]]:
    """A function that gives the calls. An op's cases must cost nothing when it is imported."""
    if isinstance(given, Iterable) and not isinstance(given, str | dict):
        given = tuple(given)
    elif not (callable(given) or (isinstance(given, str) and ":" in given)):
        raise ValueError(
            f"{argument} must be a sequence of calls, a function that returns one, or the "
            f"'module:name' of either; got {given!r:.80}."
        )

    def load(*context: Any) -> Iterable[Any]:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
        if not callable(found):
            return found
        return found(*context) if inspect.signature(found).parameters else found()

    return load
