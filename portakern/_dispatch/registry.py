"""The table of ops and kernels."""

import dataclasses
import math
import numbers
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

from portakern import _plugins
from portakern._dispatch.op import OPS, Call, Op
from portakern._dispatch.settings import Settings
from portakern._plugins import Kernel

PORTABLE = "xla"
# Known on every machine, so that a program which prefers one of them runs anywhere.
_RESERVED_NAMES = (PORTABLE, "native", "cuda", "cublas", "cudnn", "mosaic_gpu", "mosaic_tpu")
_PLATFORM_FAMILIES = {"gpu": ("cuda", "rocm")}

_ops = OPS
_registered: list[tuple[str, Kernel]] = []
_supplied: dict[str, list[tuple[str, Kernel]]] = {}  # the sound kernels of each backend
_lock = threading.RLock()

# Unlike a ContextVar, this is part of jit's cache key.
preference = jax.make_user_context(None)


def members(platform: str) -> tuple[str, ...]:
    """The platforms that a name stands for."""
    return _PLATFORM_FAMILIES.get(platform.lower(), (platform.lower(),))


def declare(op: Op) -> Op:
    with _lock:
        if (old := _ops.get(op.name)) is not None:
            homes = old.__module__, op.__module__
            # A notebook's cell may run again, and a module that is run as a script is imported too.
            is_again = homes[0] == homes[1] or "__main__" in homes
            if not is_again or str(homes[0]).startswith("portakern."):
                raise ValueError(
                    f"{homes[0]} already has an op named {op.name!r}. Give another name=."
                )
            # The old op keeps its kernels, which were written for its own meaning.
            _registered[:] = [
                (where, dataclasses.replace(kernel, op=old) if kernel.op == op.name else kernel)
                for where, kernel in _registered
            ]
        _ops[op.name] = op
    return op


def ops() -> dict[str, Op]:
    """Every op by name, with those of the packages that have an entry point."""
    _load_backends()
    return dict(_ops)


def register(
    op: str | Callable[..., Any],
    *,
    platform: str,
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    options: Sequence[str] = (),
    supports: Callable[[Call], str | None] | None = None,
    priority: float = 0,
    configure: Callable[[Call], Sequence[Settings]] | None = None,
    verify: bool = False,
) -> None:
    """Adds a kernel for an op on a platform.

    Args:
      op: the op, or its name.
      platform: "cpu", "cuda", "rocm", "tpu" or a PJRT plugin's platform name.
      name: what `implementation=`, `use` and `explain` call the kernel.
      forward: gets the op's required arrays by position and the arguments named in `options` by
        keyword. A call that sets any other argument is declined.
      backward: `backward(cotangent, saved, *arrays, **options)`. `saved` is a tuple of the result
        and the op's residuals. It returns a gradient for each required array, then one for each
        differentiable option in the order of `options`. The portable form supplies any that is
        None or left off, and all of them if there is no `backward`.
      options: the op's other arguments that the kernel honours.
      supports: takes a `Call` and returns None, or the reason for declining it.
      priority: the highest wins, and the later registration among equals. The portable form
        stands at 0. A kernel below that is not raced at first use, so it runs only when it is asked
        for by name, or where `portakern tune` found it fastest.
      configure: takes a `Call` that the kernel supports, and returns a non-empty sequence of
        mappings of static settings, such as block sizes, best guess first. `forward` and
        `backward` get the first, or the one that was clearly fastest, as keywords.
      verify: the kernel must match the portable form on a device before its first use there.
        If it does not, there is one warning, and the next kernel takes over.

    Raises:
      ValueError: for an unknown op or option, or a name that the op already has on the platform.
    """
    kernel = Kernel(
        op,
        name=name,
        forward=forward,
        backward=backward,
        options=options,
        supports=supports,
        priority=priority,
        configure=configure,
        verify=verify,
    )
    if not isinstance(platform, str) or not platform:
        raise ValueError(f"platform must be a name such as 'cpu' or 'cuda', got {platform!r}.")
    _load_backends()
    with _lock:
        _registered.append(_entry(platform, kernel))
    # Programs that are already lowered chose without this kernel.
    jax.clear_caches()


def _key(op: Any) -> Any:
    """What the table calls an op: its name, unless a later op has taken that."""
    if isinstance(op, Op):
        return op.name if _ops.get(op.name) is op else op
    return op if isinstance(op, str) else getattr(op, "__name__", repr(op))


def _entry(platform: str, kernel: Any) -> tuple[str, Kernel]:
    """Checks a kernel, and makes its row of the table."""
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernels must hold Kernel records, got {kernel!r}.")
    kernel = dataclasses.replace(kernel, op=_key(kernel.op))
    _check(kernel)
    for where, other in _table():
        shared = set(members(where)) & set(members(platform))
        if shared and (other.op, other.name) == (kernel.op, kernel.name):
            raise ValueError(f"{kernel.op} already has a kernel named {kernel.name!r} on {where}.")
    return platform.lower(), dataclasses.replace(kernel, options=tuple(kernel.options))


def _check(kernel: Kernel) -> None:
    if not isinstance(op := _ops.get(kernel.op, kernel.op), Op):
        raise ValueError(
            f"Unknown op {op!r}. The ops are {', '.join(sorted(_ops))}; pk.op makes another."
        )
    if not isinstance(kernel.name, str) or kernel.name in ("", PORTABLE):
        raise ValueError(
            f"name must be a string other than {PORTABLE!r}, which is the portable form. "
            f"Got {kernel.name!r}."
        )
    for role in ("forward", "backward", "supports", "configure", "sources"):
        value = getattr(kernel, role)
        if not callable(value) and (value is not None or role == "forward"):
            raise ValueError(f"{role} must be a function, got {value!r}.")
    known = tuple(op.options)
    if not isinstance(kernel.options, tuple | list) or any(o not in known for o in kernel.options):
        raise ValueError(
            f"options must be a sequence of {kernel.op}'s options ({', '.join(known)}), "
            f"got {kernel.options!r}."
        )
    if not isinstance(kernel.priority, numbers.Real) or math.isnan(kernel.priority):
        raise ValueError(f"priority must be a number, got {kernel.priority!r}.")
    for flag in ("verify", "compact_scales"):
        if not isinstance(value := getattr(kernel, flag), bool):
            raise ValueError(f"{flag} must be True or False, got {value!r}.")


def _load_backends() -> None:
    # Outside the lock: a backend that is being loaded may call `register`.
    for source, backend in _plugins.backends().items():
        problems = []
        with _lock:
            if source in _supplied:
                continue
            _supplied[source] = []
            for kernel in backend.kernels:
                try:
                    _supplied[source].append(_entry(backend.platform, kernel))
                except ValueError as error:
                    problems.append(str(error))
        if problems:
            warnings.warn(
                f"The portakern backend {source!r} has kernels that are ignored. "
                + " ".join(problems),
                RuntimeWarning,
                stacklevel=2,
            )


def _table() -> list[tuple[str, Kernel]]:
    with _lock:
        return [entry for entries in (*_supplied.values(), _registered) for entry in entries]


def kernels(op: Op) -> list[tuple[str, Kernel]]:
    """The op's kernels on every platform, oldest first."""
    _load_backends()
    return [entry for entry in _table() if entry[1].op == _key(op)]


def names_on(platform: str, op: str) -> list[str]:
    """The portable form and the op's kernels on a platform."""
    here = [k.name for where, k in kernels(ops()[op]) if platform.lower() in members(where)]
    return [PORTABLE, *here]


def check_name(name: Any, argument: str) -> None:
    # Now, and not at lowering: a backend that calls `register` clears JAX's caches.
    _load_backends()
    known = list(dict.fromkeys((*_RESERVED_NAMES, *(kernel.name for _, kernel in _table()))))
    if name is not None and name not in known:
        raise ValueError(f"Unknown {argument} {name!r}. The known ones are {', '.join(known)}.")


def use(name: str | None) -> AbstractContextManager[Any]:
    """Prefers the named kernel for the calls that it supports, in code traced inside the block.

    >>> with pk.use("xla"):
    ...     y = pk.matmul(jnp.ones((2, 8)), jnp.ones((8, 4), jnp.bfloat16))

    Args:
      name: "xla" (the portable form), "native", "cuda", "cublas", "cudnn", "mosaic_gpu",
        "mosaic_tpu", a vendor's kernel, or None for no preference.
    """
    check_name(name, "kernel name")
    return preference(name)


def is_customised(names: Sequence[str]) -> bool:
    """Whether one of these ops has a kernel that is not built in, or a kernel is preferred."""
    known = {kernel.name for name in names for _, kernel in kernels(_ops[name])}
    return preference.value not in (None, "native", "cuda") or not known <= {*_RESERVED_NAMES}


def registered() -> list[Kernel]:
    return [kernel for _, kernel in _registered]
