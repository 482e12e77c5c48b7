"""Calls the real launcher from XLA's CPU backend, with a stand-in for NVIDIA's driver.

A process can have only one libcuda.so.1, so these run in one of their own.
"""

import ctypes
import functools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from portakern._backends.cuda.nvrtc import compiler, files, launcher
from portakern._backends.cuda.nvrtc.program import Program

# What the stand-in reports, followed by one place that it leaves alone.
_SEEN = ("first", "second", "x", "y", "z", "threads", "stream", "code_size", "untouched")
_driver = None


def build(folder, *flags):
    path, source = folder / "stand_in.so", Path(__file__).with_name("stand_in_driver.cc")
    options = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *flags]
    headers = ["-isystem", jax.ffi.include_dir()]
    subprocess.run(["c++", *options, *headers, source, "-o", path], check=True)
    return path


def prepare(path):
    global _driver
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 3)
    # Once it is loaded, the launcher's dlopen finds it by its soname and searches no further.
    _driver = ctypes.CDLL(str(path))
    _driver.relay_to(ctypes.CDLL(str(files.installed("portakern_launcher.so")))[launcher.HANDLER])
    jax.ffi.register_ffi_target(launcher.HANDLER, jax.ffi.pycapsule(_driver.relay), platform="cpu")
    launcher.CALL_NAMES = dict.fromkeys(("kernel", "absent"), launcher.HANDLER)
    compiler.binary = lambda program, target: program.header.encode()


def _call(first, second=None, *, code, name="kernel", grid=(1,), threads=32, start=None):
    result = jax.ShapeDtypeStruct((len(_SEEN),), np.uint32)
    in_place = None if start is None else {0: start}
    sizes = {"grid": grid, "threads": threads, "in_place": in_place}
    return launcher.call(Program(name, code), "sm_80", [first, second], [result], **sizes)[0]


def _named(report):
    return dict(zip(_SEEN, np.asarray(report).tolist(), strict=True))


def launch(options):
    """What the driver saw, or the error's message."""
    arrays = {k: np.uint32(options.pop(k)) for k in ("first", "second", "start") if k in options}
    try:
        return _named(jax.jit(functools.partial(_call, **options))(**arrays))
    except jax.errors.JaxRuntimeError as error:
        return str(error)


def on_every_device(code):
    mesh = jax.make_mesh((3,), ("x",))
    each = functools.partial(_call, code=code)
    split = jax.shard_map(
        each, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False
    )
    inputs = jax.device_put(np.uint32([7, 8, 9]), jax.NamedSharding(mesh, jax.P("x")))
    return list(map(_named, np.asarray(jax.jit(split)(inputs)).reshape(3, -1)))


def from_threads(codes, count):
    """Thread `i` launches the codes in turn on its own input, and all start together."""
    programs = [
        jax.jit(functools.partial(_call, code=code)).lower(np.uint32(0)).compile() for code in codes
    ]
    barrier = threading.Barrier(count)

    def work(i):
        barrier.wait()
        return [_named(program(np.uint32(i))) for program in programs * 20]

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def loads():
    return _driver.count_loads()


def traits():
    jax.devices()
    return ctypes.c_uint.in_dll(_driver, "traits").value
