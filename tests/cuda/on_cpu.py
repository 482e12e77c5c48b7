"""Runs an NVIDIA kernel that is plain JAX on the CPU, with the choices that it makes for a GPU."""

import contextlib
import dataclasses
from unittest import mock

from dispatch.helpers import QUICK

from portakern._backends import cuda
from portakern._dispatch import registry
from portakern._trials.run import run_case


def _moved(kernel, name, chip, settings):
    def supports(call):
        return kernel.supports(dataclasses.replace(call, chip=chip))

    def configure(call):
        offered = (
            kernel.configure(dataclasses.replace(call, chip=chip)) if kernel.configure else [{}]
        )
        return [{**offered[0], **settings}]

    changes = {"name": name, "supports": supports, "configure": configure, "verify": False}
    return "cpu", dataclasses.replace(kernel, **changes)


@contextlib.contextmanager
def on_cpu(kernel, chip, **settings):
    """Gives the name to ask for. It differs with the settings, which JAX's caches do not see."""
    name = f"{kernel} as on {chip} with {settings}"
    kernels = [_moved(k, name, chip, settings) for k in cuda.load().kernels if k.name == kernel]
    with mock.patch.object(registry, "_registered", kernels):
        yield name


def outcome_of(case, kernel, chip, **settings):
    with on_cpu(kernel, chip, **settings) as name:
        return run_case(case, name, "cpu", QUICK)
