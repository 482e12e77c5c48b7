"""Holds a compiled program for each batch size, and sends each call to its own."""

import collections
import concurrent.futures
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from portakern._compat import private
from portakern._precompile.loading import (
    memory_shortage,
    persistent_cache,
    progress_bar,
    working_memory,
)
from portakern._precompile.padding import batch_axes, cut, pad_batch
from portakern._precompile.signature import Signature, is_traced
from portakern._precompile.state import Updated, apply_updates, with_updates
from portakern.device._cache import program_holders

_MOST_WORKERS = 8  # Each compilation takes host memory, and starts threads of its own.


class Precompiled:
    """What `precompile` returns: one compiled program for each batch size.

    As in `jax.jit`, a program belongs to the settings that it was traced under, `portakern.use`
    among them, and a call under other settings compiles its own.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        signature: Signature,
        sizes: tuple[int, ...],
        *,
        pad: bool,
        donate_argnums: tuple[int, ...],
        options: dict[str, Any] | None,
        cache_dir: str | None,
    ) -> None:
        self._name = getattr(fn, "__name__", type(fn).__name__)
        # JAX keys its caches on the function, so a wrapper of our own lets them die with us.
        # An unused argument is kept because it may be the only one that names the device.
        self._jitted = jax.jit(with_updates(fn), donate_argnums=donate_argnums, keep_unused=True)
        self._signature, self._sizes, self._pad = signature, sizes, pad
        self._options, self._cache_dir = options, cache_dir
        self._argnum = signature.cheapest_argnum
        # Gives the thread's settings that key `jax.jit`'s cache, `portakern.use` among them.
        self._trace_context = private("trace_context")
        self._context = self._trace_context()
        self._programs = _Programs()
        self._other_programs: dict[tuple[Hashable, ...], _Programs] = {}
        program_holders.add(self)

    @property
    def compiled_sizes(self) -> tuple[int, ...]:
        """The batch sizes that are compiled under the current settings, in ascending order."""
        return tuple(sorted(self._current().compiled))

    def __call__(self, *args: Any) -> Any:
        programs = self._current()
        try:
            batch = args[self._argnum]
            leaf = batch if hasattr(batch, "shape") else jax.tree.leaves(batch)[0]
            program = programs.compiled[leaf.shape[0]]
        except (AttributeError, LookupError):
            program = None
        result = (
            self._call_new_size(programs, args) if program is None else self._run(program, args)
        )
        return apply_updates(result, args) if type(result) is Updated else result

    def __repr__(self) -> str:
        return f"<precompiled {self._name}, compiled_sizes={self.compiled_sizes}>"

    def _current(self) -> "_Programs":
        context = self._trace_context()
        if len(context) > len(self._context):
            self._adopt_new_settings()
        if context == self._context:  # Comparing is several times cheaper than hashing.
            return self._programs
        return self._other_programs.get(context) or self._other_programs.setdefault(
            context, _Programs()
        )

    def _adopt_new_settings(self) -> None:
        """An import, such as Pallas's, may define settings. What is compiled saw their defaults."""
        # A new thread is inside no context manager.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            defaults = pool.submit(self._trace_context).result()
        known = list(self._other_programs.items())
        self._other_programs = {key + defaults[len(key) :]: value for key, value in known}
        context = self._context
        self._context = context + defaults[len(context) :]

    def _drop_programs(self) -> None:
        self._programs, self._other_programs = _Programs(), {}

    def _run(self, program: jax.stages.Compiled, args: Sequence[Any]) -> Any:
        try:
            return program(*args)  # JAX checks the arguments, in C++.
        except TypeError:
            if not is_traced(args):
                self._signature.size_of(args)  # Its errors are the clearer ones.
                raise
        return self._jitted(*args)

    def _call_new_size(self, programs: "_Programs", args: tuple) -> Any:
        size = self._signature.size_of(args)
        padded = size
        if self._pad and size:  # An empty batch has no row to repeat.
            padded = next((listed for listed in self._sizes if listed >= size), size)
        program = programs.compiled.get(padded)
        # A padded call comes this way every time, so it must not walk the weights.
        if is_traced(args if program is None else self._signature.batched(args)):
            return self._jitted(*args)
        if padded == size:
            return self._run(program or self._compile_once(programs, size), args)
        axes = self._batch_axes(programs, padded)
        program = program or self._compile_once(programs, padded)
        results, tree = jax.tree.flatten(
            self._run(program, pad_batch(self._signature, args, padded))
        )
        for i, axis in enumerate(axes):
            if axis is not None:
                results[i] = cut(results[i], axis, size)
        return jax.tree.unflatten(tree, results)

    def _compile_once(self, programs: "_Programs", size: int) -> jax.stages.Compiled:
        with programs.locks.setdefault(size, threading.Lock()):
            if size not in programs.compiled:
                lowered = self._trace(size).lower()
                with persistent_cache(self._cache_dir):
                    programs.compiled[size] = lowered.compile(self._options)
            return programs.compiled[size]

    def _trace(self, size: int) -> jax.stages.Traced:
        return self._jitted.trace(*self._signature.at(size))

    def _preload(self) -> None:
        """Compiles the listed sizes, smallest first, until device memory runs short."""
        for size in self._sizes if self._pad else ():
            if self._smallest_padded_to(size) < size:
                self._batch_axes(self._programs, size)
        workers = min(os.cpu_count() or 1, _MOST_WORKERS)
        waiting = collections.deque(self._sizes)
        running: dict[concurrent.futures.Future, int] = {}
        shortage, needed = None, 0
        with (
            persistent_cache(self._cache_dir),
            progress_bar(f"Compiling {self._name}", len(waiting)) as advance,
            concurrent.futures.ThreadPoolExecutor(workers, "precompile") as pool,
        ):
            while running or (waiting and not shortage):
                while waiting and len(running) < workers and not shortage:
                    shortage = memory_shortage(self._signature.devices, needed)
                    if not shortage:
                        # Tracing reads this thread's settings; only the compiler runs on others.
                        lowered = self._trace(waiting[0]).lower()
                        running[pool.submit(lowered.compile, self._options)] = waiting.popleft()
                for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                    size = running.pop(future)
                    try:
                        program = self._programs.compiled[size] = future.result()
                    except jax.errors.JaxRuntimeError as error:
                        if "RESOURCE_EXHAUSTED" not in str(error):
                            raise
                        shortage = str(error)
                    else:
                        needed = max(needed, working_memory(program))
                        advance()
        if shortage:
            left = [size for size in self._sizes if size not in self._programs.compiled]
            warnings.warn(
                f"Device memory is short, so batch sizes {left} of {self._name} will be compiled "
                f"when they are first used. {shortage}",
                RuntimeWarning,
                stacklevel=3,
            )

    def _smallest_padded_to(self, size: int) -> int:
        return 1 + max((listed for listed in self._sizes if listed < size), default=0)

    def _batch_axes(self, programs: "_Programs", size: int) -> list[int | None]:
        if size not in programs.batch_axes:
            # JAX traces an axis of length 1 in other steps, so that size cannot be compared.
            other = max(self._smallest_padded_to(size), 2)
            if other == size or not self._signature.takes(other):
                other = 2 * size
            batched = self._signature.leaf_is_batched
            programs.batch_axes[size] = batch_axes(self._name, self._trace, batched, size, other)
        return programs.batch_axes[size]


class _Programs:
    """What has been compiled under one set of JAX's settings, by batch size."""

    def __init__(self) -> None:
        self.compiled: dict[int, jax.stages.Compiled] = {}
        self.locks: dict[int, threading.Lock] = {}
        self.batch_axes: dict[int, list[int | None]] = {}
