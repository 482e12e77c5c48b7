"""Counts the cases that each built-in kernel accepts, into accepted_cases.json.

Run it with the newest jax after adding a case or a kernel, and read the change: a count that falls
is a kernel that has started to decline calls.
"""

import collections
import contextlib
import json
from pathlib import Path
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from portakern._backends.cuda.nvrtc import compiler, launcher
from portakern._dispatch import registry
from portakern._dispatch.explain import decisions
from portakern._trials import run, table
from portakern._trials.case import is_traced

FILE = Path(__file__).with_suffix(".json")
CHIPS = {"cpu": "cpu", "cuda": "NVIDIA H100 80GB HBM3", "tpu": "TPU v6 lite"}


@contextlib.contextmanager
def with_nvidias_libraries():
    with (
        mock.patch.object(cudnn, "check_cudnn_version", return_value=9_12_00),
        mock.patch.object(compiler, "objection", return_value=None),
        mock.patch.object(launcher, "register", return_value=None),
    ):
        yield


def accepting(case, platforms):
    """Each platform and kernel that could run the case."""
    made = case.draw().made
    arrays = {name: value for name, value in made.items() if is_traced(value)}
    call = jax.jit(lambda arrays: case.function(**made | arrays, implementation=None))
    for platform in platforms:
        found = (each for _, each, _ in decisions(call, (arrays,), platform, CHIPS[platform]))
        if choice := next((each.choice for each in found if each.op == case.op), None):
            names = [name for name, why in choice.rejected.items() if why.endswith("has priority")]
            names += [choice.kernel.name] if choice.kernel else []
            yield from (f"{platform} {name}" for name in names)


def counted(name):
    op, counts = registry.ops()[name], collections.Counter()
    kernels = [(where, kernel.name) for where, kernel in registry.kernels(op)]
    for case in table._all_cases(op) if kernels else ():
        with run._context(case, None), with_nvidias_libraries():
            counts.update(accepting(case, {where for where, _ in kernels}))
    return {key: counts[key] for key in sorted(map(" ".join, kernels))}


if __name__ == "__main__":
    counts = {name: counted(name) for name in sorted(registry.ops())}
    FILE.write_text(json.dumps(counts, indent=1) + "\n")
