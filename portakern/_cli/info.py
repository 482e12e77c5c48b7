"""Show the versions, the devices and their memory, and the kernel that each op gets."""

import argparse
import dataclasses
import json
import platform as python_platform
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from portakern import _plugins, _versions, device
from portakern._backends.cpu import library
from portakern._checkpoints.source import one_line
from portakern._dispatch import explain, registry
from portakern._dispatch.tuning import autotune, records, verification
from portakern._trials.probe import MODELS
from portakern.device._detection import platforms

_PACKAGES = ("portakern", "jax", "jaxlib", "flax", "numpy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    with warnings.catch_warnings():
        # Whatever failed to load is part of the report.
        warnings.simplefilter("ignore")
        report = _report()
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))


def _report() -> dict[str, Any]:
    native = library.load()
    found, failed = platforms()
    versions = {"python": python_platform.python_version()}
    versions |= {name: _versions.installed(name) for name in _PACKAGES}
    return {
        "versions": versions,
        "flax_problem": _flax_problem(),
        "default_platform": device.get_device(),
        "devices": [_describe(each) for devices in found.values() for each in devices],
        "cpu_kernels": dataclasses.asdict(native),
        "kernels": {platform: _kernels(platform) for platform in found},
        "tuning": _tuning(found),
        "failed_platforms": failed,
        "failed_backends": _plugins.failures(),
    }


def _flax_problem() -> str | None:
    try:
        _versions.import_flax()
    except ImportError as error:
        return one_line(error)
    return None


def _describe(each: jax.Device) -> dict[str, Any]:
    info = device.DeviceInfo(each)
    memory = {"free": device.get_memory_info(each)[0], **device.memory_stats(each)}
    return {"name": str(info), **dataclasses.asdict(info), "memory": memory}


def _kernels(platform: str) -> dict[str, Any]:
    """For a typical call of each op: a small model's shapes, in the platform's usual dtype."""
    from portakern._trials import table  # The other commands start faster without it.

    found, key = {}, jax.eval_shape(lambda: jax.random.key(0))
    dtype = "float32" if platform == "cpu" else "bfloat16"
    for name, op in sorted(registry.ops().items()):
        try:
            probes = table.probes(op, MODELS["small"], dtype)
            if not probes:
                raise ValueError(f"it has no case in {dtype}")
            probe = next((probe for probe in probes if probe.typical), probes[-1])
            types = [jax.eval_shape(maker, key) for maker in probe.makers]
            # A kernel that crashes when it is tried must not take this report with it.
            with verification.waived():
                record = explain(probe.function, *types, platform=platform)[0]
        except Exception as error:  # Another package's op may raise anything.
            found[name] = {"kernel": f"unknown: {one_line(error)}", "settings": {}, "rejected": {}}
        else:
            found[name] = {
                part: getattr(record, part) for part in ("kernel", "settings", "rejected")
            }
    return found


def _tuning(found: dict[str, list[jax.Device]]) -> dict[str, Any]:
    kinds = {
        platform: len(records.measurements(platform.lower(), devices[0].device_kind))
        for platform, devices in found.items()
    }
    raced = [name for name, devices in found.items() if autotune.is_on(name.lower(), devices[0])]
    state = records.state()
    file = state.path and str(state.path)
    return {"file": file, "kinds": kinds, "problem": state.problem, "autotuning": raced}


def _size(count: int | None) -> str:
    return "unknown" if count is None else f"{count / 2**30:.1f} GiB"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    if report["flax_problem"]:
        yield report["flax_problem"]
    yield f"\nDevices (JAX runs on {report['default_platform']} by default)"
    for each in report["devices"]:
        cores = f", {each['core_count']} cores" if each["core_count"] else ""
        memory = f"{_size(each['memory']['free'])} free of {_size(each['total_memory'])}"
        yield f"  {each['name']}  {each['kind']}{cores}; memory: {memory}"
    for heading in ("failed_platforms", "failed_backends"):
        for name, reason in report[heading].items():
            yield f"  {name}: not available. {one_line(reason)}"
    native = report["cpu_kernels"]
    usable = f"{native['instruction_set']} (this machine runs {', '.join(native['usable'])})"
    yield f"\nCPU instruction set: {native['problem'] or usable}"
    tuning = report["tuning"]
    used = [f"{n} kinds of call on {platform}" for platform, n in tuning["kinds"].items() if n]
    summary = f"{', '.join(used) or 'none'} in {tuning['file']}" if tuning["file"] else "off"
    yield f"\nTuning: {tuning['problem'] or summary}"
    yield f"Autotuning at first use: {', '.join(tuning['autotuning']) or 'off'}"
    for platform, ops in report["kernels"].items():
        yield f"\nKernels on {platform}, for a typical call"
        yield from (f"  {op:<22} {choice['kernel']}" for op, choice in ops.items())
