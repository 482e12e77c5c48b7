"""A chip's figures come from the device, and from its name only when it is absent."""

import types
from unittest import mock

import jax
import pytest
from cuda import calls
from cuda.chips import A100, H100, HAS_MOSAIC

import portakern as pk
from portakern._backends.cuda.chips import Chip, chip_of


def named(name):
    return chip_of(types.SimpleNamespace(chip=name))


def present(name, capability, multiprocessors, shared_memory):
    """Gives this process a GPU with the attributes that JAX's CUDA devices have."""
    gpu = types.SimpleNamespace(
        device_kind=name,
        compute_capability=capability,
        core_count=multiprocessors,
        shared_memory_per_block_optin=shared_memory,
    )
    real = jax.local_devices

    def local_devices(*args, backend=None):
        return [gpu] if backend == "cuda" else real(*args, backend=backend)

    return mock.patch.object(jax, "local_devices", local_devices)


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("Tesla V100-SXM2-16GB", (70, 80, 98304)),
        ("Tesla T4", (75, 40, 65536)),
        ("Quadro RTX 5000", (75, 48, 65536)),
        (A100, (80, 108, 166912)),
        ("NVIDIA A10", (86, 72, 101376)),
        ("NVIDIA RTX A4000", (86, 48, 101376)),
        ("NVIDIA L4", (89, 58, 101376)),
        ("NVIDIA RTX 5000 Ada Generation", (89, 100, 101376)),
        ("NVIDIA GeForce RTX 4090", (89, 128, 101376)),
        (H100, (90, 132, 232448)),
        ("NVIDIA H100 PCIe", (90, 114, 232448)),
        ("NVIDIA B200", (100, 148, 232448)),
        ("NVIDIA GeForce RTX 5090", (120, 170, 101376)),
    ],
)
def test_an_absent_chip_is_known_by_its_name(name, figures):
    assert named(name) == Chip(name, *figures)


@pytest.mark.parametrize("name", ["NVIDIA T400", "NVIDIA H1000", "NVIDIA Graphics Device", None])
def test_an_unknown_name_gets_the_least_chip_and_says_so(name):
    chip = named(name)
    assert (chip.is_known, chip.capability, chip.shared_memory) == (False, 75, 65536)
    assert "not known without the device" in str(chip)


def test_a_present_chip_is_read_whatever_its_name():
    with present("NVIDIA Graphics Device", "13.1", 200, 300_000):
        assert named("NVIDIA Graphics Device") == Chip("NVIDIA Graphics Device", 131, 200, 300_000)
        assert named(A100).capability == 80  # lowering for another chip than the local one
    slice_of_a100 = f"{A100} MIG 1g.10gb"
    with present(slice_of_a100, "8.0", 14, 166912):
        assert named(slice_of_a100).multiprocessors == 14


@pytest.mark.skipif(not HAS_MOSAIC, reason="the kernels need jax 0.11.2")
def test_mosaic_takes_a_hopper_of_any_name_and_fills_its_multiprocessors():
    function, arguments = calls.MODELS["int4_row"].build("mosaic_gpu")
    with present("NVIDIA Graphics Device", "9.0", 60, 232448):
        (record,) = pk.explain(function, arguments, platform="cuda")
    assert (record.kernel, record.settings["blocks"]) == ("mosaic_gpu", 4 * 60)
