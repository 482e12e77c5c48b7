"""Every program, with every setting that `portakern tune` may try, compiles for the H100."""

import contextlib

import pytest
from cuda import compiler
from cuda.calls import AWKWARD, MODELS
from cuda.worker import Worker

pytestmark = pytest.mark.compiles


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(compiler.prepare)) as worker:
        yield worker


def compiled(worker, call):
    results = worker(compiler.compile_candidates, call)
    spills, report = results[0]
    assert set(spills) == call.programs, report
    return results


@pytest.mark.parametrize("name", MODELS)
def test_model_shapes_spill_no_register(worker, name):
    for spills, report in compiled(worker, MODELS[name]):
        assert not any(spills.values()), report
        assert "serialized" not in report  # ptxas's warning that no two wgmmas overlap


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes(worker, name):
    compiled(worker, AWKWARD[name])
