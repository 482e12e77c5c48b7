"""Runs the `cuda` kernels' own sources on the CPU, under the address and undefined sanitizers.

Each launch runs twice, with its blocks, warps and lanes in opposite orders, and must give the same
bits. Results start as NaN, so one that is never written shows.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from cuda.chips import A100

from portakern._backends.cuda import nvrtc
from portakern._backends.cuda.nvrtc import compiler, files, launcher
from portakern._dispatch import registry

NAME = "emulated"
_HERE = Path(__file__).parent
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_LINKER = ["-fuse-ld=gold"] if shutil.which("ld.gold") else []  # it takes a third of the time
# A fiber's stack is never freed, and the sanitizer's stand-in frames know only one stack.
_ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}


class Fault(Exception):
    pass


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | _ENVIRONMENT)
    if done.returncode:
        raise Fault(done.stderr)


@functools.cache
def _runtime():
    """A folder that lasts as long as the process, with the part that all kernels share."""
    folder = tempfile.TemporaryDirectory()
    shared = Path(folder.name, "runtime.o")
    sources = (_HERE / "scheduler.cc", _HERE / "arithmetic.cc")
    _run("c++", "-std=c++20", "-O2", "-U_FORTIFY_SOURCE", "-r", "-nostdlib", "-o", shared, *sources)
    return folder, shared


@functools.cache
def _executable(program, sources):
    root, shared = _runtime()
    folder = Path(tempfile.mkdtemp(dir=root.name))
    main = f"#include <{program.name}.cu>\n#include <entry.h>\n"
    for name, text in (*sources, ("constants.h", program.header), ("main.cc", main)):
        (folder / name).write_text(text)
    # The emulator's folder comes first, so that its instructions.cuh is the one found.
    flags = (
        "-std=c++20",
        "-fno-strict-aliasing",
        f"-DKERNEL={program.name}",
        *_SANITIZERS,
        *_LINKER,
    )
    _run("c++", *flags, "-I", _HERE, "-I", folder, folder / "main.cc", shared, "-o", folder / "run")
    return folder / "run"


def _execute(executable, order, sizes, buffers, results):
    with tempfile.TemporaryDirectory() as folder:
        paths = ["null" if data is None else Path(folder, str(i)) for i, data in enumerate(buffers)]
        for path, data in zip(paths, buffers, strict=True):
            if data is not None:
                path.write_bytes(data)
        _run(executable, order, *map(str, sizes), *paths)
        after = [None if path == "null" else path.read_bytes() for path in paths]
    if after[:-results] != buffers[:-results]:
        raise Fault("the kernel wrote to an input")
    return after[-results:]


class Emulator:
    """Stands in for `launcher.call`. `launched` names the programs that ran to their end."""

    def __init__(self, sources):
        self.launched, self.faults, self._sources = [], [], tuple(sources.items())

    def launch(self, program, target, inputs, results, *, grid, threads, in_place=None):
        sizes = (threads, *(*grid, 1, 1)[:3])

        def run(inputs, in_place):
            starts = [
                in_place.get(i, np.full(r.shape, np.nan, r.dtype)) for i, r in enumerate(results)
            ]
            buffers = [None if a is None else np.asarray(a).tobytes() for a in (*inputs, *starts)]
            try:
                executable = _executable(program, self._sources)
                first, second = (
                    _execute(executable, order, sizes, buffers, len(results))
                    for order in ("forward", "backward")
                )
                if first != second:
                    raise Fault("the result depends on the order of the threads")
            except Fault as fault:  # raised later, since a callback's error loses its type
                self.faults.append(fault)
                return starts
            self.launched.append(program.name)
            pairs = zip(first, results, strict=True)
            return [np.frombuffer(data, r.dtype).reshape(r.shape) for data, r in pairs]

        return jax.pure_callback(run, list(results), list(inputs), in_place or {})


def _on_the_cpu(kernel, candidate):
    def as_on_a_gpu(call):
        return dataclasses.replace(call, chip=A100)

    def configure(call):
        candidates = kernel.configure(as_on_a_gpu(call))
        return [candidates[candidate % len(candidates)]]

    return "cpu", dataclasses.replace(
        kernel,
        name=NAME,
        supports=lambda call: kernel.supports(as_on_a_gpu(call)),
        configure=configure,
        verify=False,
    )


@contextlib.contextmanager
def emulating(candidate=0, sources=None):
    """Offers the kernels on the CPU as `NAME`, with the given one of their settings."""
    emulator = Emulator(sources or files.sources())
    kernels = [_on_the_cpu(kernel, candidate) for kernel in nvrtc.KERNELS]
    with (
        mock.patch.object(registry, "_registered", kernels),
        mock.patch.object(launcher, "call", emulator.launch),
        mock.patch.object(launcher, "register", return_value=None),
        mock.patch.object(compiler, "objection", return_value=None),
        mock.patch.object(compiler, "target_for", return_value=NAME),
    ):
        yield emulator
    if emulator.faults:
        raise emulator.faults[0]
