"""Every use of JAX's private API in this package. Those without a public twin have fallbacks."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import compiler, config, xla_bridge

# `jax.extend.backend` has this under the same name, but importing it imports Pallas.
backends = xla_bridge.backends

# The thread's settings that key `jax.jit`'s cache, `jax.make_user_context` values among them.
trace_context: Callable[[], tuple[Hashable, ...]] = getattr(config, "trace_context", tuple)

_EMPTY_PROGRAM = """
func.func @main() -> tensor<i32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  return %zero : tensor<i32>
}"""


def backends_started() -> bool:
    return bool(getattr(xla_bridge, "backends_are_initialized", bool)())


def start_errors() -> dict[str, str]:
    """Why each backend that JAX gave up on quietly failed, by its registered name."""
    return dict(getattr(xla_bridge, "_backend_errors", {}))


def required_backends() -> dict[str, Any]:
    """The registrations whose failure JAX raises for: plugins, and the CPU."""
    registrations = getattr(xla_bridge, "_backend_factories", {})
    return {name: r for name, r in registrations.items() if not getattr(r, "fail_quietly", True)}


@contextlib.contextmanager
def tolerate_broken_plugins(failures: dict[str, str]) -> Iterator[None]:
    """Lets JAX start the other backends past a broken plugin, and notes why that one failed."""

    def note(record: logging.LogRecord) -> bool:
        # JAX only logs a plugin module that raises before it has registered anything.
        if "plugin configuration error" in str(record.msg) and isinstance(record.args, tuple):
            error = record.exc_info and record.exc_info[1]
            name = str(record.args[0]) if record.args else "plugin"
            failures[name] = f"{type(error).__name__}: {error}" if error else record.getMessage()
        return True

    logger = logging.getLogger(xla_bridge.__name__)
    logger.addFilter(note)
    try:
        getattr(xla_bridge, "_discover_and_register_pjrt_plugins", tuple)()
    finally:
        logger.removeFilter(note)
    required = required_backends().values()
    for registration in required:
        registration.fail_quietly = True
    try:
        yield
    finally:
        for registration in required:
            registration.fail_quietly = False


def gpu_platform(client: Any) -> str:
    """Tells apart the clients that all call themselves "gpu"."""
    name = getattr(client, "_raw_platform", "gpu")
    if name != "gpu":
        return name
    return "rocm" if "rocm" in client.platform_version.lower() else "cuda"


def queue_marker(device: jax.Device) -> Callable[[], Any]:
    """A function that queues an empty program on `device` and returns its result.

    It bypasses `jax.jit`, so no mesh, trace or cache that the caller has set up affects it.
    """
    try:
        options = compiler.get_compile_options(1, 1, device_assignment=np.array([[device.id]]))
        program = device.client.compile_and_load(_EMPTY_PROGRAM, [device], options)
        run = program.execute_sharded
    except (AttributeError, TypeError):
        return jax.jit(lambda: 0, out_shardings=jax.sharding.make_single_device_sharding(device))
    return lambda: run([]).disassemble_into_single_device_arrays()
