"""The models of benchmarks/steps.py, at tiny sizes."""

import sys
from pathlib import Path

import pytest

import portakern as pk

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import step_models

pytestmark = pytest.mark.thorough


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("name", step_models.MODELS)
def test_a_training_step_has_the_same_metrics_statistics_and_gradients(name):
    model = step_models.make(name, "tiny")
    steps = model.training(pk.accelerate), model.training(lambda function: function)
    got, wanted = (step_models.first_step(step(*arguments)) for step, arguments in steps)
    for ours, plain in zip(got, wanted, strict=True):
        assert step_models.distance(ours, plain) < 1e-4
    assert pk.accelerate(model.predict).report(model.variables, *model.inputs).changed
