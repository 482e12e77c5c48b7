"""How JAX starts its backends and queues work. Most of it can do without JAX's private names."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from portakern._compat import MissingInJaxError, private, private_or, raw_platform

_EMPTY_PROGRAM = """
func.func @main() -> tensor<i32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  return %zero : tensor<i32>
}"""


def backends() -> dict[str, Any]:
    return private("backends")()


def backends_started() -> bool:
    return bool(private_or("backends_are_initialized", bool)())


def start_errors() -> dict[str, str]:
    """Why each backend that JAX gave up on quietly failed, by its registered name."""
    return dict(private_or("_backend_errors", {}))


def required_backends() -> dict[str, Any]:
    """The registrations whose failure JAX raises for: plugins, and the CPU."""
    registrations = private_or("_backend_factories", {})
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

    logger = private_or("logger", logging.getLogger("jax"))
    logger.addFilter(note)
    try:
        private_or("_discover_and_register_pjrt_plugins", tuple)()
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
    name = raw_platform(client)
    if name != "gpu":
        return name
    return "rocm" if "rocm" in client.platform_version.lower() else "cuda"


def queue_marker(device: jax.Device) -> Callable[[], Any]:
    """A function that queues an empty program on `device` and returns its result.

    It bypasses `jax.jit`, so no mesh, trace or cache that the caller has set up affects it.
    """
    try:
        options = private("get_compile_options")(1, 1, device_assignment=np.array([[device.id]]))
        program = device.client.compile_and_load(_EMPTY_PROGRAM, [device], options)
        run = program.execute_sharded
    except (MissingInJaxError, AttributeError, TypeError):
        return jax.jit(lambda: 0, out_shardings=jax.sharding.make_single_device_sharding(device))
    return lambda: run([]).disassemble_into_single_device_arrays()
