"""Compiles for an A100 or an H100 with the real CUDA compilers, on a machine that has no GPU."""

import dataclasses
import functools
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
from cuda import decoders
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import portakern as pk
from portakern._backends import cuda
from portakern._dispatch import registry

_NAME = "compiled_gpu"


def prepare():
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the CUDA plugin


@functools.cache
def _topology(chip):
    text = pathlib.Path(__file__).with_name(f"{chip}.txtpb").read_text()
    return topologies.get_topology_desc(platform="cuda", target_config=text, topology="1x1x1")


def _with_candidate(kernel, candidate, counts):
    def configure(call):
        candidates = kernel.configure(call)
        counts.append(len(candidates))
        return [candidates[candidate]]

    return "cuda", dataclasses.replace(kernel, name=_NAME, configure=configure)


def _output_of(function):
    """What ptxas prints, which does not pass through Python."""
    with tempfile.TemporaryFile("w+") as file:
        saved = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in saved:
                os.dup2(file.fileno(), stream)
            function()
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
        file.seek(0)
        return file.read()


def compile_candidates(call):
    """For each setting, the bytes that each program spills and ptxas's whole report.

    Mosaic compiles a program once, so a later setting reports only the programs that it changes.
    """
    counts = []
    first = _compile(call, 0, counts)
    return [first, *(_compile(call, candidate, counts) for candidate in range(1, counts[0]))]


def compile_as_chosen(call):
    """The program's text and its bytes of temporaries. Triton would need a GPU to be tuned on."""
    compiled = _lowered(call, None).compile({"xla_gpu_enable_triton_gemm": False})
    return compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes


def compile_step(chip, layers, settings):
    """The work that XLA gives the GPU for a decoding step, as it prints it."""
    with tempfile.TemporaryDirectory() as folder:
        lowered = _lowered_for(chip, *decoders.step(layers, **settings), donate_argnums=0)
        lowered.compile({"xla_dump_to": folder})
        (thunks,) = pathlib.Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        return thunks.read_text()


def compile_training(chip, compute_format):
    """The text of the gradients of an MLP with two weights."""

    def loss(x, up, down):
        return jax.numpy.square(jax.nn.gelu(x @ up) @ down).mean()

    step = jax.grad(pk.accelerate(loss, compute_format=compute_format), (0, 1, 2))
    shapes = (4, 512, 1024), (1024, 4096), (4096, 1024)
    lowered = _lowered_for(chip, step, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    return lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()


def _lowered(call, kernel):
    with jax.enable_x64(call.x64):
        return _lowered_for("h100", *call.build(kernel))


def _lowered_for(chip, function, *types, **options):
    (device,) = _topology(chip).devices
    mesh = Mesh([device], ("x",))
    whole = NamedSharding(mesh, PartitionSpec())
    types = jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=whole), types)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(device):
        return jax.jit(function, **options).lower(*types)


def _compile(call, candidate, counts):
    mosaic = [kernel for kernel in cuda.load().kernels if kernel.name == "mosaic_gpu"]
    kernels = [_with_candidate(kernel, candidate, counts) for kernel in mosaic]
    with mock.patch.object(registry, "_registered", kernels):
        lowered = _lowered(call, _NAME)
    report = _output_of(lowered.compile)
    pattern = r"properties for portakern_(\w+?)_mosaic_gpu_kernel.*?(\d+) bytes spill stores"
    found = sorted((int(size), name) for name, size in re.findall(pattern, report, re.DOTALL))
    return {name: size for size, name in found}, report  # the largest, where a name repeats
