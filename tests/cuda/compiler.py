"""Compiles for each kind of card with the real CUDA compilers, on a machine that has no GPU."""

import dataclasses
import functools
import os
import pathlib
import re
import string
import tempfile
from unittest import mock

import jax
from cuda import decoders
from cuda.chips import CARDS
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import portakern as pk
from portakern._backends import cuda
from portakern._backends.cuda import chips
from portakern._dispatch import registry

_NAME = "compiled_gpu"


def prepare():
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the CUDA plugin


@functools.cache
def topology(sm, count=1):
    chip = chips._named(CARDS[sm])
    text = string.Template(pathlib.Path(__file__).with_name("target.txtpb").read_text()).substitute(
        dataclasses.asdict(chip),
        shared_memory_per_core=chip.shared_memory + 1024,
        major=sm // 10,
        minor=sm % 10,
        features="ACCELERATED_FEATURES" if sm >= chips.HOPPER else "NONE",
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=text, topology=f"1x1x{count}"
    )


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


def compile_candidates(call, sm, most=None):
    """For each setting, the bytes that each program spills and ptxas's whole report.

    Mosaic compiles a program once, so a later setting reports only the programs that it changes.
    """
    counts = []
    first = _compile(call, sm, 0, counts)
    return [first, *(_compile(call, sm, each, counts) for each in range(1, most or counts[0]))]


def compile_on_cublas(call):
    """The program's text and its bytes of temporaries. Triton would need a GPU to be tuned on."""
    compiled = _lowered(call, chips.HOPPER, "cublas").compile({"xla_gpu_enable_triton_gemm": False})
    return compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes


def compile_step(sm, layers, settings):
    """The work that XLA gives the GPU for a decoding step, as it prints it."""
    with tempfile.TemporaryDirectory() as folder:
        lowered = _lowered_for(sm, *decoders.step(layers, **settings), donate_argnums=0)
        lowered.compile({"xla_dump_to": folder})
        (thunks,) = pathlib.Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        return thunks.read_text()


def compile_training(sm, compute_format):
    """The text of the gradients of an MLP with two weights."""

    def loss(x, up, down):
        return jax.numpy.square(jax.nn.gelu(x @ up) @ down).mean()

    step = jax.grad(pk.accelerate(loss, compute_format=compute_format), (0, 1, 2))
    shapes = (4, 512, 1024), (1024, 4096), (4096, 1024)
    lowered = _lowered_for(sm, step, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    return lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()


def _lowered(call, sm, kernel):
    with jax.enable_x64(call.x64):
        return _lowered_for(sm, *call.build(kernel))


def _lowered_for(sm, function, *types, **options):
    (device,) = topology(sm).devices
    mesh = Mesh([device], ("x",))
    whole = NamedSharding(mesh, PartitionSpec())
    types = jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=whole), types)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(device):
        return jax.jit(function, **options).lower(*types)


def _compile(call, sm, candidate, counts):
    mosaic = [kernel for kernel in cuda.load().kernels if kernel.name == "mosaic_gpu"]
    kernels = [_with_candidate(kernel, candidate, counts) for kernel in mosaic]
    limit = core.artificial_shared_memory_limit(chips._named(CARDS[sm]).shared_memory)
    with mock.patch.object(registry, "_registered", kernels), limit:
        lowered = _lowered(call, sm, _NAME)
    report = _output_of(lowered.compile)
    pattern = r"properties for portakern_(\w+?)_mosaic_gpu_kernel.*?(\d+) bytes spill stores"
    found = sorted((int(size), name) for name, size in re.findall(pattern, report, re.DOTALL))
    return {name: size for size, name in found}, report  # the largest, where a name repeats
