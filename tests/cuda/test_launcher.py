"""The launcher, called by XLA, against a stand-in for NVIDIA's driver."""

import contextlib
import functools

import pytest
from cuda import driver
from cuda.worker import Worker


def worker_with(path):
    return contextlib.closing(Worker(functools.partial(driver.prepare, path)))


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with worker_with(driver.build(tmp_path_factory.mktemp("driver"))) as worker:
        yield worker


def test_passes_the_buffers_the_sizes_and_the_stream(worker):
    call = {"first": 5, "second": 6, "code": "abc", "grid": (70_000, 3, 2), "threads": 96}
    seen = worker(driver.launch, call)
    del seen["untouched"]
    sizes = {"x": 70_000, "y": 3, "z": 2, "threads": 96}
    assert seen == {"first": 5, "second": 6, "stream": 100, "code_size": 3, **sizes}


def test_passes_null_and_a_result_that_starts_as_an_operand(worker):
    seen = worker(driver.launch, {"first": 5, "code": "abc", "start": [41] * 9})
    assert (seen["first"], seen["second"], seen["untouched"]) == (5, 0, 41)


def test_may_be_recorded_in_a_cuda_graph(worker):
    assert worker(driver.traits) == 1  # XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"code": "!"}, "could not load its CUDA kernel kernel: CUDA_ERROR_INVALID_IMAGE (200)"),
        (
            {"code": "a", "name": "absent"},
            "its CUDA kernel absent: CUDA_ERROR_NOT_FOUND (500)",
        ),
        ({"code": "b", "threads": 2048}, "could not launch its CUDA kernel kernel: error (1)"),
    ],
)
def test_reports_each_failure_and_goes_on(worker, call, message):
    for _ in range(2):
        assert message in worker(driver.launch, {"first": 1, **call})
    assert worker(driver.launch, {"first": 3, "code": "sound"})["first"] == 3


def test_one_load_serves_each_device_on_its_own_stream(worker):
    before = worker(driver.loads)
    seen = worker(driver.on_every_device, "for all devices")
    assert [(each["first"], each["stream"]) for each in seen] == [(7, 100), (8, 101), (9, 102)]
    assert worker(driver.loads) == before + 1


def test_threads_load_each_kernel_once_and_keep_their_own_arguments(worker):
    before, codes = worker(driver.loads), ["t", "tt", "ttt"]
    for thread, seen in enumerate(worker(driver.from_threads, codes, 6)):
        expected = [(thread, len(code)) for code in codes * 20]
        assert [(each["first"], each["code_size"]) for each in seen] == expected
    assert worker(driver.loads) == before + len(codes)


def test_names_what_an_old_driver_lacks(tmp_path):
    with worker_with(driver.build(tmp_path, "-DTOO_OLD")) as worker:
        message = worker(driver.launch, {"first": 1, "code": "a"})
    assert "it has no cuLaunchKernel; CUDA 12 is needed" in message
