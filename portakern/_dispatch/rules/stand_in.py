"""Makes up a call like one that is being lowered, whose values are not known, for a race."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from portakern._dispatch.leaves import arrays_in, is_inexact, is_quantized, leading_dtype
from portakern._dispatch.names import is_batch, trait
from portakern._dispatch.op import Axes, Site
from portakern._dispatch.rules.computation import Arrays, Types, bare
from portakern._dispatch.sizes import sized_for
from portakern._dispatch.tuning.findings import TransientError
from portakern._dispatch.tuning.race import Race, tolerance_for, unchecked
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS
from portakern.device import get_memory_info

Forward = Any  # that of forward.py, which imports this

# The most work and bytes of a race's call. Nothing is known of a plugin's speed.
_LIMITS = {"cpu": (1 << 31, 1 << 27), **dict.fromkeys(("cuda", "rocm", "tpu"), (1 << 39, 1 << 29))}
_PLUGIN_LIMITS = 1 << 32, 1 << 27
_LEAST_CUT = 256  # of an axis that is no batch's: a shorter one may take another route
_PERIOD = 65_537
_starts = itertools.count(step=1009)


def work_of(forward: Forward, types: Types) -> int | None:
    """None for symbolic sizes, and where nothing says what integers the op takes."""
    arguments = forward.arguments(types)
    if not all(isinstance(size, int) for each in types for size in each.shape):
        return None
    if forward.op.stand_in is None and not all(map(is_inexact, arrays_in(arguments))):
        return None
    if forward.op.work:
        return forward.op.work(**arguments)
    return sum(math.prod(array.shape) for array in arrays_in(arguments))


def race_for(forward: Forward, types: Types, site: Site, x64: bool, device: jax.Device) -> Race:
    site = Site(site.platform, site.chip)
    with _plain_settings(x64):
        forward, args = _made_up(forward, _cut_down(forward, types, site, device), device)
        results = forward.result_types(args) if forward.differentiated else ()
        cotangents = jax.device_put([_repeated(_uniform(), each) for each in results], device)
    plain = dataclasses.replace(forward, with_residual=False, preferred=None)
    places = plain.tree.unflatten(range(len(args)))
    trained = arrays_in([plain.arguments(args)[name] for name in plain.op.arrays])
    wrt = tuple(
        i
        for i in jax.tree.leaves([places.get(name) for name in plain.op.arrays])
        if is_inexact(args[i]) and any(args[i] is array for array in trained)
    )

    def program(args: Arrays, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        with sized_for(site.platform):
            if not (cotangents and wrt):
                return plain.run(site, args), ()
            count = len(plain.result_types(args))
            saved = (plain.saving() or plain).run(site, args)
            return saved[:count], plain.pull_back(site, wrt, args, saved, cotangents[:count])

    tolerance = tolerance_for(site.platform, leading_dtype(args), forward.set_options)
    arguments = args, cotangents
    return Race(plain.op, program, arguments, device, tolerance, lambda: _plain_settings(x64))


@contextlib.contextmanager
def _plain_settings(x64: bool) -> Iterator[None]:
    with jax.enable_x64(x64), unchecked():
        yield


def _cut_down(forward: Forward, types: Types, site: Site, device: jax.Device) -> Types:
    """Halves the longest axes that a mesh could split, until the call is quick enough."""
    most_work, most_bytes = _LIMITS.get(site.platform, _PLUGIN_LIMITS)
    most_work //= 3 if forward.differentiated else 1
    most_bytes = min(most_bytes, (get_memory_info(device)[0] or 8 * most_bytes) // 8)

    def excess(types: Types) -> float:
        held = (*types, *forward.result_types(types))
        size = sum(math.prod(t.shape) * t.dtype.itemsize for t in held)
        return max((work_of(forward, types) or 0) / most_work, size / most_bytes)

    while excess(types) > 1 and (halved := _halved(types, forward.axes(types)[0])):
        types = halved
    if excess(types) > 4:
        raise TransientError
    return types


def _halved(types: Types, axes: list[Axes]) -> Types | None:
    sizes: dict[str, set[int]] = {}
    # A long axis that no other array shares, as a vocabulary is, can be cut without a name.
    every = [size for each in types for size in each.shape]
    alone = {size for size in every if size >= 8 * _LEAST_CUT and every.count(size) == 1}
    axes = [
        tuple(
            name or (f"of {n}" if n in alone else None)
            for name, n in zip(names, each.shape, strict=True)
        )
        for each, names in zip(types, axes, strict=True)
    ]
    for each, names in zip(types, axes, strict=True):
        for name, size in zip(names, each.shape, strict=True):
            if name:
                sizes.setdefault(name, set()).add(size)

    def may_halve(name: str, found: set[int]) -> bool:
        is_sequence = bool(trait(name, "placed") or trait(name, "beside"))
        is_even = len(found) == 1 or all(size % 2 == 0 for size in found)
        return min(found) > 1 and is_even and not is_sequence

    if not (able := [name for name, found in sizes.items() if may_halve(name, found)]):
        return None
    # First what leaves the work of each step as it was.
    long = [name for name in able if min(sizes[name]) >= 2 * _LEAST_CUT]
    cut = max(long or list(filter(is_batch, able)) or able, key=lambda name: max(sizes[name]))
    return [
        bare(each).update(
            shape=tuple(
                -(-n // 2) if name == cut else n for name, n in zip(names, each.shape, strict=True)
            )
        )
        for each, names in zip(types, axes, strict=True)
    ]


def _made_up(forward: Forward, types: Types, device: jax.Device) -> tuple[Forward, Arrays]:
    own = forward.op.stand_in(**forward.arguments(types)) if forward.op.stand_in else {}
    given, made = forward.tree.unflatten(types), {}
    axes = forward.tree.unflatten([any(map(is_batch, names)) for names in forward.axes(types)[0]])
    for name, value in given.items():
        is_weight = name != forward.op.arrays[0] and not any(jax.tree.leaves(axes[name]))
        if (chosen := own.get(name, np.asarray)) is not None:
            fill = functools.partial(_filled, chosen, is_weight)
            made[name] = jax.tree.map(fill, value, is_leaf=is_quantized)
    args, tree = jax.tree.flatten(jax.device_put(made, device))
    options = tuple(name for name in forward.set_options if name in made or name not in given)
    return dataclasses.replace(forward, tree=tree, set_options=options), args


def _filled(chosen: Any, is_weight: bool, array: Any) -> Any:
    """`chosen` is as `Op.stand_in` gives it. A weight keeps its products near 1."""
    if is_quantized(array):
        return _quantized(array)
    if not callable(chosen):
        return np.broadcast_to(chosen, array.shape).astype(array.dtype)
    bound = max(array.shape[-2], 1) ** -0.5 if is_weight and len(array.shape) > 1 else 1
    return _repeated(chosen(_uniform() * bound if is_inexact(array) else _uniform() > 0), array)


def _quantized(w: QuantizedArray) -> QuantizedArray:
    format = FORMATS[w.format]
    # That leaves out the codes of 8-bit floats which are not finite.
    allowed = 0xB7 if format.bits == 8 and not format.is_integer else 0xFF
    words = np.random.default_rng(0).integers(1 << 32, size=_PERIOD) & allowed * 0x01010101
    scale = max(w.shape[-2], 1) ** -0.5 / (2 ** (format.bits - 1) if format.is_integer else 1)

    def leaf(path: Any, array: Any) -> np.ndarray:
        name = jax.tree_util.keystr(path)
        if array.dtype == np.uint32:
            return _repeated(words, array)
        if array.dtype == np.uint8:  # e8m0, or 1 in e4m3
            value = 127 + round(math.log2(scale)) if format.power_scales else 0x38
        elif "scale" in name:
            is_last = "outer" in name or (w.outer_scales is None and is_inexact(array))
            value = scale if is_last else 1
        else:
            value = 0
        return np.full(array.shape, value, array.dtype)

    return jax.tree.map_with_path(leaf, w)


@functools.cache
def _uniform() -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, _PERIOD)


def _repeated(values: np.ndarray, like: Any) -> np.ndarray:
    """Drawing every value would take as long as the race. Each array starts somewhere else."""
    return np.resize(np.roll(values, next(_starts)).astype(like.dtype), like.shape)
