"""Makes arguments of the quantized weights that a function captured, which JAX cannot trace."""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax

from portakern._quant import QuantizedArray
from portakern._rewrite import sources


def with_weights_as_leaves(fn: Any) -> Any:
    """`fn`, or a `Partial` like it whose leaves include them, and those of what it calls."""
    done: dict[int, tuple[Any, Any]] = {}

    def lifted(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item, item  # A function may capture itself.
            remake, held = _opened(item)
            moved = {name: new for name, old in held.items() if _holds_weights(new := lifted(old))}
            if moved:
                done[id(item)] = (
                    item,
                    jax.tree_util.Partial(functools.partial(_call, remake), moved),
                )
        return done[id(item)][1]

    return lifted(fn)


def _call(remake: Callable[..., Any], moved: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return remake(moved)(*args, **kwargs)


def _holds_weights(tree: Any) -> bool:
    # Not `jax.tree.leaves`, since a captured object may hold itself, or keys that have no order.
    waiting, seen = [tree], {}
    while waiting:
        if isinstance(item := waiting.pop(), QuantizedArray):
            return True
        if id(item) not in seen:
            seen[id(item)] = item
            waiting += item.values() if isinstance(item, dict) else _children(item)
    return False


def _children(item: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(item, is_leaf=lambda x: x is not item) if x is not item]


def _opened(fn: Any) -> tuple[Callable[[dict[str, Any]], Any], dict[str, Any]]:
    """What `fn` holds, and a function that makes its twin with some of that replaced."""
    if type(fn) is functools.partial:
        held: dict[str, Any] = {"function": fn.func, "args": fn.args, "keywords": fn.keywords}

        def bound(moved: dict[str, Any]) -> Any:
            function, args, keywords = (held | moved).values()
            return functools.partial(function, *args, **keywords)

        return bound, held
    if inspect.ismethod(fn):
        return _opened(functools.partial(fn.__func__, fn.__self__))
    if not inspect.isfunction(fn) or not sources.is_users(fn.__code__.co_filename):
        return lambda _: fn, {}
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
    used = {n: fn.__globals__[n] for n in _globals(fn.__code__) if n in fn.__globals__}
    filled = {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}

    def twin(moved: dict[str, Any]) -> Any:
        given = {name: moved[name] for name in used.keys() & moved.keys() - cells.keys()}
        scope = fn.__globals__ | given if given else fn.__globals__
        closure = (types.CellType(moved[n]) if n in moved else cell for n, cell in cells.items())
        defaults = moved.get("<defaults>", fn.__defaults__)
        function = types.FunctionType(fn.__code__, scope, fn.__name__, defaults, tuple(closure))
        function.__kwdefaults__ = moved.get("<keywords>", fn.__kwdefaults__)
        return function

    return twin, used | filled | {"<defaults>": fn.__defaults__, "<keywords>": fn.__kwdefaults__}


@functools.lru_cache(maxsize=1024)
def _globals(code: types.CodeType) -> set[str]:
    inner = (_globals(each) for each in code.co_consts if isinstance(each, types.CodeType))
    loaded = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return set(loaded).union(*inner)
