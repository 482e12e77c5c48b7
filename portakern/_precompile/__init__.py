"""Compiles a function for a list of batch sizes ahead of its first call."""

import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from portakern._precompile.programs import Precompiled
from portakern._precompile.signature import Signature

_CUDA_GRAPH_OPTIONS: dict[bool, dict[str, Any]] = {
    True: {
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,  # XLA leaves short runs of kernels out by default.
    },
    False: {"xla_gpu_enable_command_buffer": ""},
}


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
) -> Precompiled:
    """Compiles `fn` for each batch size, so that no call waits for the compiler.

    Args:
      fn: a function that `jax.jit` accepts, taking its arguments by position. Its changes to the
        variables of an NNX argument are kept, as under `nnx.jit`.
      *examples: one pytree of arrays or `jax.ShapeDtypeStruct`s for each argument. Only their
        shapes, dtypes and shardings are kept, and their own batch size does not matter.
      batch_sizes: the sizes to compile. Any other is compiled when it is first used.
      batch_argnums: the arguments whose every leaf has the batch as its first axis.
      on_load: compile every listed size now, in parallel, rather than when it is first used.
      pad: run an unlisted size as the next listed one, repeating the last row, and cut the results
        back. A function whose results the padding could change is refused.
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
    signature = Signature(examples, _checked_argnums("batch_argnums", batch_argnums, examples))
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
