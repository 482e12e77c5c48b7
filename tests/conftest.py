import gc
import itertools
import math
import os
from pathlib import Path

import jax
import pytest

# No test, nor any process that one starts, follows the user's own tuning.
os.environ["PORTAKERN_TUNING_FILE"] = "off"
os.environ["PORTAKERN_CUDA_CACHE"] = "off"

# Most programs here are tiny, and splitting one among threads costs more than compiling it.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

# Placement and sharding are tested on four devices.
jax.config.update("jax_num_cpu_devices", 4)
_TESTS = itertools.count()


def pytest_collection_finish():
    # What is imported by now lives to the end, so no collection of garbage need look at it.
    gc.freeze()
    gc.set_threshold(50_000)


def compiling(*, quickly):
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", quickly)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def unoptimised():
    """For tests that compile many tiny programs, and run each once."""
    yield from compiling(quickly=True)


@pytest.fixture
def optimised():
    """For tests that run long, even where CI asks for quick compiling."""
    yield from compiling(quickly=False)


@pytest.fixture
def all_optimised(optimised):
    """For tests that compare programs' bits: earlier ones may have left unoptimised programs."""
    jax.clear_caches()


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `portakern` with some arguments, and gives its status, stdout and stderr."""
    from portakern._cli import generate, main, progress

    # In this process it would turn on the persistent cache for every later test.
    monkeypatch.setattr(generate, "keep_compiled_programs", lambda: None)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    # However slow the machine, no line of progress comes before an error.
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", math.inf)
    return run


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled kernel takes memory mappings, of which Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if next(_TESTS) % 10 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
