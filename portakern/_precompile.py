"""Compiles a function for a list of batch sizes ahead of its first call."""

import collections
import concurrent.futures
import contextlib
import functools
import numbers
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from portakern import device
from portakern.device._cache import program_holders
from portakern.device._internals import trace_context

_CUDA_GRAPH_OPTIONS: dict[bool, dict[str, Any]] = {
    True: {
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,  # XLA leaves short runs of kernels out by default.
    },
    False: {"xla_gpu_enable_command_buffer": ""},
}

# A loaded program and its graphs take device memory that no analysis reports. Preloading leaves
# this much free for them, or a twentieth of a device too small to spare it.
_HEADROOM = 256 * 2**20

_MOST_WORKERS = 8  # Each compilation takes host memory, and starts threads of its own.

_cache_lock = threading.RLock()


def precompile(
    fn: Callable[..., Any],
    *examples: Any,
    batch_sizes: Iterable[int],
    batch_argnums: int | Sequence[int] = 0,
    on_load: bool = True,
    pad: bool = False,
    donate_argnums: int | Sequence[int] = (),
    cuda_graphs: bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> "Precompiled":
    """Compiles `fn` for each batch size, so that no call waits for the compiler.

    Args:
      fn: a function that `jax.jit` accepts, taking its arguments by position.
      *examples: one pytree of arrays or `jax.ShapeDtypeStruct`s for each argument. Only their
        shapes, dtypes and shardings are kept, and their own batch size does not matter.
      batch_sizes: the sizes to compile. Any other is compiled when it is first used.
      batch_argnums: the arguments whose every leaf has the batch as its first axis.
      on_load: compile every listed size now, in parallel, rather than when it is first used.
      pad: run an unlisted size as the next listed one, repeating the last row, and cut the results
        back. The rows must not affect each other.
      donate_argnums: as in `jax.jit`.
      cuda_graphs: whether GPU programs run as CUDA or HIP graphs. None leaves that to XLA.
      cache_dir: a folder for JAX's persistent cache, from which later processes load the programs.

    Returns:
      A callable like `jax.jit(fn)`, whose `compiled_sizes` lists what has been compiled.

    Example:
      >>> double = precompile(lambda x: 2 * x, np.ones((1, 3), "float32"), batch_sizes=[4, 1])
      >>> double.compiled_sizes
      (1, 4)
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable. Got {type(fn).__name__}.")
    for name, flag in (("on_load", on_load), ("pad", pad), ("cuda_graphs", cuda_graphs)):
        if not isinstance(flag, bool) and (name, flag) != ("cuda_graphs", None):
            raise TypeError(f"{name} must be True or False. Got {flag!r}.")
    sizes = _checked_sizes(batch_sizes)
    signature = _Signature(examples, _checked_argnums("batch_argnums", batch_argnums, examples))
    for size in sizes:
        signature.batched_at(size)
    on_gpu = any(each.platform == "gpu" for each in signature.devices)
    precompiled = Precompiled(
        fn,
        signature,
        sizes,
        pad=pad,
        donate_argnums=_checked_argnums("donate_argnums", donate_argnums, examples),
        options=_CUDA_GRAPH_OPTIONS[cuda_graphs] if on_gpu and cuda_graphs is not None else None,
        cache_dir=_checked_folder(cache_dir),
    )
    if on_load:
        precompiled._preload()
    return precompiled


class Precompiled:
    """What `precompile` returns: one compiled program for each batch size.

    As in `jax.jit`, a program belongs to the settings that it was traced under, `portakern.use`
    among them, and a call under other settings compiles its own.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        signature: "_Signature",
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
        self._jitted = jax.jit(
            functools.partial(fn), donate_argnums=donate_argnums, keep_unused=True
        )
        self._signature, self._sizes, self._pad = signature, sizes, pad
        self._options, self._cache_dir = options, cache_dir
        self._argnum = signature.cheapest_argnum
        self._context = trace_context()
        self._programs = _Programs()
        self._other_programs: dict[Hashable, _Programs] = {}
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
        if program is None:
            return self._call_new_size(programs, args)
        return self._run(program, args)

    def __repr__(self) -> str:
        return f"<precompiled {self._name}, compiled_sizes={self.compiled_sizes}>"

    def _current(self) -> "_Programs":
        context = trace_context()
        if context == self._context:  # Comparing is several times cheaper than hashing.
            return self._programs
        return self._other_programs.get(context) or self._other_programs.setdefault(
            context, _Programs()
        )

    def _drop_programs(self) -> None:
        self._programs, self._other_programs = _Programs(), {}

    def _run(self, program: jax.stages.Compiled, args: Sequence[Any]) -> Any:
        try:
            return program(*args)  # JAX checks the arguments, in C++.
        except TypeError:
            if not _is_traced(args):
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
        if _is_traced(args if program is None else self._signature.batched(args)):
            return self._jitted(*args)
        program = program or self._compile_once(programs, padded)
        if padded == size:
            return self._run(program, args)
        if padded not in programs.batch_axes:
            programs.batch_axes[padded] = self._find_batch_axes(padded)
        results, tree = jax.tree.flatten(self._run(program, self._signature.pad(args, padded)))
        for i, axis in enumerate(programs.batch_axes[padded]):
            if axis is not None:
                results[i] = _cut(results[i], axis, size)
        return jax.tree.unflatten(tree, results)

    def _compile_once(self, programs: "_Programs", size: int) -> jax.stages.Compiled:
        with programs.locks.setdefault(size, threading.Lock()):
            if size not in programs.compiled:
                lowered = self._trace(size).lower()
                with _persistent_cache(self._cache_dir):
                    programs.compiled[size] = lowered.compile(self._options)
            return programs.compiled[size]

    def _trace(self, size: int) -> jax.stages.Traced:
        return self._jitted.trace(*self._signature.at(size))

    def _preload(self) -> None:
        """Compiles the listed sizes, smallest first, until device memory runs short."""
        workers = min(os.cpu_count() or 1, _MOST_WORKERS)
        waiting = collections.deque(self._sizes)
        running: dict[concurrent.futures.Future, int] = {}
        shortage, needed = None, 0
        with (
            _persistent_cache(self._cache_dir),
            _progress(f"Compiling {self._name}", len(waiting)) as advance,
            concurrent.futures.ThreadPoolExecutor(workers, "precompile") as pool,
        ):
            while running or (waiting and not shortage):
                while waiting and len(running) < workers and not shortage:
                    shortage = _memory_shortage(self._signature.devices, needed)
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
                        needed = max(needed, _working_memory(program))
                        advance()
        if shortage:
            left = [size for size in self._sizes if size not in self._programs.compiled]
            warnings.warn(
                f"Device memory is short, so batch sizes {left} of {self._name} will be compiled "
                f"when they are first used. {shortage}",
                RuntimeWarning,
                stacklevel=3,
            )

    def _find_batch_axes(self, size: int) -> list[int | None]:
        """Each result's batch axis: the one that follows the size. Equal lengths prove nothing."""
        other = next((listed for listed in self._sizes if listed != size), 2 * size)
        traced = self._trace(size)
        tree: Any
        results, tree = jax.tree.flatten_with_path(traced.out_info)
        others, other_tree = jax.tree.flatten(self._trace(other).out_info)
        if tree != other_tree:
            raise ValueError(
                f"pad=True needs results of one structure at every batch size. Got {tree} at "
                f"{size} and {other_tree} at {other}."
            )
        from_batch = _reached(traced.jaxpr.jaxpr, self._signature.leaf_is_batched)
        axes: list[int | None] = []
        for (path, result), twin, reached in zip(results, others, from_batch, strict=True):
            name = f"result{jax.tree_util.keystr(path)} of {self._name}"
            lengths = list(zip(result.shape, twin.shape, strict=False))
            changed = [axis for axis, (a, b) in enumerate(lengths) if a != b]
            if result.ndim != twin.ndim or [lengths[i] for i in changed] not in (
                [],
                [(size, other)],
            ):
                raise ValueError(
                    f"pad=True cannot cut the padding from {name}, which is {result.shape} at "
                    f"batch size {size} and {twin.shape} at {other}. Give it one batch axis, or "
                    "pass pad=False."
                )
            if reached and not changed:
                warnings.warn(
                    f"The {name} has no batch axis but is computed from the batch, so with "
                    "pad=True it may count the padding. Reduce over the batch after the call.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            axes.append(changed[0] if changed else None)
        return axes


class _Programs:
    """What has been compiled under one set of JAX's settings, by batch size."""

    def __init__(self) -> None:
        self.compiled: dict[int, jax.stages.Compiled] = {}
        self.locks: dict[int, threading.Lock] = {}
        self.batch_axes: dict[int, list[int | None]] = {}


class _Signature:
    """The examples' types and shardings, at any batch size. Holds none of their data."""

    def __init__(self, examples: tuple, batch_argnums: tuple[int, ...]) -> None:
        if _is_traced(examples):
            raise TypeError("examples hold tracers. Call precompile outside jax.jit and the like.")
        leaves = jax.tree.leaves(examples)
        home = next(filter(None, map(_placed_on, leaves)), None)
        # As in `jax.jit`, an array that was never placed goes where the others are. If none was,
        # they still stay on the device that they were made on.
        fallback = None
        made_on = {leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array)}
        if home is None and len(made_on) == 1:
            (only,) = made_on
            home = fallback = None if only.device_set == {device.resolve()} else only
        if home is None or isinstance(getattr(home, "mesh", None), AbstractMesh):
            self.devices = [device.resolve()]
        else:
            self.devices = list(home.addressable_devices)
        self._types = jax.tree.map_with_path(
            lambda path, leaf: _type_of(path, leaf, fallback), examples
        )
        self._batched: dict[int, tuple[list, Any]] = {
            argnum: jax.tree.flatten_with_path(self._types[argnum]) for argnum in batch_argnums
        }
        if not self._batched or not all(leaves for leaves, _ in self._batched.values()):
            raise ValueError(
                f"batch_argnums must name arguments that hold arrays. Got {batch_argnums}."
            )
        self.cheapest_argnum = min(batch_argnums, key=lambda i: self._batched[i][1].num_nodes)
        self.leaf_is_batched = [
            argnum in batch_argnums
            for argnum, example in enumerate(self._types)
            for _ in jax.tree.leaves(example)
        ]

    def batched(self, args: tuple) -> list[Any]:
        return [args[argnum] for argnum in self._batched]

    def batched_at(self, size: int) -> dict[int, Any]:
        """The types of the batched arguments at `size`, by position."""
        return {
            argnum: tree.unflatten(_with_batch(argnum, path, leaf, size) for path, leaf in leaves)
            for argnum, (leaves, tree) in self._batched.items()
        }

    def at(self, size: int) -> list[Any]:
        batched = self.batched_at(size)
        return [batched.get(argnum, example) for argnum, example in enumerate(self._types)]

    def size_of(self, args: Sequence[Any]) -> int:
        """The batch size of a call, after checking its batched arguments against the examples."""
        if len(args) != len(self._types):
            raise TypeError(
                f"Expected {len(self._types)} arguments, one for each example. Got {len(args)}."
            )
        first = None
        for argnum, (examples, tree) in self._batched.items():
            leaves, given = jax.tree.flatten(args[argnum])
            if tree != given:
                raise TypeError(f"args[{argnum}] is {given}, but its example is {tree}.")
            for leaf, (path, example) in zip(leaves, examples, strict=True):
                shape = getattr(leaf, "shape", ())
                if not shape or shape[1:] != example.shape[1:]:
                    wanted = ", ".join(map(str, ("batch", *example.shape[1:])))
                    raise TypeError(
                        f"{_leaf_name('args', argnum, path)} has shape {shape}, but was "
                        f"precompiled for ({wanted}). Only the batch size may vary."
                    )
                first = first or (argnum, path, shape[0])
                if shape[0] != first[2]:
                    raise ValueError(
                        f"{_leaf_name('args', argnum, path)} has batch size {shape[0]}, but "
                        f"{_leaf_name('args', *first[:2])} has {first[2]}. They must be equal."
                    )
        assert first is not None
        return first[2]

    def pad(self, args: tuple, size: int) -> list[Any]:
        padded = list(args)
        for argnum, (examples, tree) in self._batched.items():
            padded[argnum] = tree.unflatten(
                _resize(leaf, 0, size, example.sharding)
                for leaf, (_, example) in zip(jax.tree.leaves(args[argnum]), examples, strict=True)
            )
        return padded


def _checked_sizes(batch_sizes: Iterable[int]) -> tuple[int, ...]:
    problem = "batch_sizes must be a list of positive integers, such as [1, 8, 32]. Got {!r}."
    if not isinstance(batch_sizes, Iterable):
        raise TypeError(problem.format(batch_sizes))
    sizes = list(batch_sizes)
    if not all(map(_is_integer, sizes)):
        raise TypeError(problem.format(sizes))
    if not sizes or min(sizes) < 1:
        raise ValueError(problem.format(sizes))
    return tuple(sorted({int(size) for size in sizes}))


def _checked_argnums(name: str, argnums: Any, examples: tuple) -> tuple[int, ...]:
    listed = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if not all(map(_is_integer, listed)):
        raise TypeError(f"{name} must be an integer or a list of integers. Got {argnums!r}.")
    if not all(-len(examples) <= argnum < len(examples) for argnum in listed):
        raise ValueError(
            f"{name} is {argnums!r}, but there are {len(examples)} examples. Pass one example for "
            "each of fn's arguments, and count them from 0."
        )
    return tuple(sorted({int(argnum) % len(examples) for argnum in listed}))


def _checked_folder(cache_dir: Any) -> str | None:
    if cache_dir is None:
        return None
    if not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be a folder's path. Got {cache_dir!r}.")
    folder = os.fspath(cache_dir)
    if "://" in folder:  # JAX also takes the address of a bucket.
        return folder
    if not folder or os.path.isfile(os.path.expanduser(folder)):
        raise ValueError(f"cache_dir must be a folder, which need not exist. Got {folder!r}.")
    return os.path.abspath(os.path.expanduser(folder))


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _leaf_name(root: str, argnum: int, path: Any) -> str:
    return f"{root}[{argnum}]{jax.tree_util.keystr(path)}"


def _placed_on(leaf: Any) -> Sharding | None:
    is_placed = isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "committed", False)
    return leaf.sharding if is_placed else None


def _type_of(path: Any, leaf: Any, fallback: Sharding | None) -> jax.ShapeDtypeStruct:
    try:
        kind = jax.typeof(leaf)
    except TypeError:
        raise TypeError(
            f"examples{jax.tree_util.keystr(path)} must be an array, a number or a "
            f"jax.ShapeDtypeStruct. Got {leaf!r}; bind a static value with functools.partial."
        ) from None
    sharding = _placed_on(leaf) or fallback
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _with_batch(argnum: int, path: Any, example: Any, size: int) -> jax.ShapeDtypeStruct:
    if not example.shape:
        raise ValueError(
            f"{_leaf_name('examples', argnum, path)} is a scalar, but every leaf of an argument in "
            "batch_argnums needs the batch as its first axis. Pass it as an argument of its own."
        )
    shape = (size, *example.shape[1:])
    if not _divides(example.sharding, shape):
        raise ValueError(
            f"Batch size {size} cannot be split evenly as {_leaf_name('examples', argnum, path)} "
            f"is: {example.sharding}. List multiples of the number of shards in batch_sizes; "
            "pad=True then serves the sizes between them."
        )
    return example.update(shape=shape)


def _divides(sharding: Sharding | None, shape: tuple[int, ...]) -> bool:
    try:
        return sharding is None or sharding.shard_shape(shape) is not None
    except ValueError:
        return False


def _cut(x: jax.Array, axis: int, length: int) -> jax.Array:
    if _is_traced(x):  # Only the unbatched arguments were, as in a gradient for the weights.
        return jax.lax.slice_in_dim(x, 0, length, axis=axis)
    cut = _resize(x, axis, length, _placed_on(x))
    return cut if isinstance(cut, jax.Array) else jax.device_put(cut)


def _resize(x: Any, axis: int, length: int, sharding: Sharding | None) -> Any:
    """Cuts an axis to `length`, or lengthens it with its last entry, which is valid input."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    if isinstance(sharding, NamedSharding) and not _divides(sharding, shape):
        spec = PartitionSpec(*(None if i == axis else s for i, s in enumerate(sharding.spec)))
        sharding = sharding.update(spec=spec)
    if isinstance(x, jax.Array):
        if not _is_host_readable(x):
            return _resizer(axis, length, sharding)(x)
        sharding = sharding or _placed_on(x)
    # Through NumPy nothing is compiled, which is the point of padding.
    resized = np.take(jax.device_get(x), np.arange(length), axis, mode="clip")
    return resized if sharding is None else jax.device_put(resized, sharding)


def _is_host_readable(x: jax.Array) -> bool:
    on_cpu = next(iter(x.devices())).platform == "cpu"
    return on_cpu and x.is_fully_addressable and isinstance(x.dtype, np.dtype)


@functools.lru_cache(maxsize=1024)
def _resizer(axis: int, length: int, sharding: Sharding | None) -> Callable[[jax.Array], Any]:
    def resize(x: jax.Array) -> jax.Array:
        rows = (*[slice(None)] * axis, np.minimum(np.arange(length), x.shape[axis] - 1))
        if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
            return x.at[rows].get(out_sharding=sharding)
        return x[rows]

    return jax.jit(resize, out_shardings=sharding)


def _reached(jaxpr: Any, marked: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the marked inputs."""
    seen = {id(var) for var, is_marked in zip(jaxpr.invars, marked, strict=True) if is_marked}
    for equation in jaxpr.eqns:
        inputs = [id(var) in seen for var in equation.invars]
        outputs = [any(inputs)] * len(equation.outvars)
        if equation.primitive.name == "jit":
            outputs = _reached(equation.params["jaxpr"].jaxpr, inputs)
        seen.update(id(var) for var, hit in zip(equation.outvars, outputs, strict=True) if hit)
    return [id(var) in seen for var in jaxpr.outvars]


def _working_memory(program: jax.stages.Compiled) -> int:
    """The bytes that a call takes on each device besides its arguments; 0 if XLA does not say."""
    try:
        usage = program.memory_analysis()
    except jax.errors.JaxRuntimeError:
        usage = None
    if usage is None:
        return 0
    return usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes


def _memory_shortage(devices: Sequence[jax.Device], needed: int) -> str | None:
    """Why no more should be loaded, if the programs so far could not run with headroom left."""
    for each in devices:
        free, total = device.get_memory_info(each)
        if free is not None and total is not None:
            wanted = needed + min(_HEADROOM, total // 20)
            if free < wanted:
                return f"{device.DeviceInfo(each)} has {free:,} bytes free and needs {wanted:,}."
    return None


@contextlib.contextmanager
def _persistent_cache(folder: str | None) -> Iterator[None]:
    """Points JAX's one cache at `folder`, for quick compilations too, and then back."""
    if folder is None:
        yield
        return

    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX reads the folder's name only once.

    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    with _cache_lock:
        theirs = {name: getattr(jax.config, name) for name in ours}
        apply(ours)
        try:
            yield
        finally:
            apply(theirs)


@contextlib.contextmanager
def _progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step, which moves a bar if there is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns()[:2], progress.MofNCompleteColumn())
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
