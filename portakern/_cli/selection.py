"""The device and the ops that `check` and `tune` work on."""

import argparse
from collections.abc import Iterator

import jax

from portakern._dispatch import registry
from portakern.device import DeviceInfo, resolve


class _OpNames:
    """Not a list, which would load every package's ops whatever the command."""

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(registry.ops()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: where JAX runs)")
    parser.add_argument(
        "--op",
        action="append",
        choices=_OpNames(),
        metavar="NAME",
        help="only this op; may be repeated",
    )


def device(arguments: argparse.Namespace) -> jax.Device:
    try:
        return resolve(arguments.device)
    except RuntimeError as error:  # No backend has started.
        raise ValueError(str(error)) from None


def ops(arguments: argparse.Namespace) -> list[str]:
    return sorted(set(arguments.op or registry.ops()))


def describe(chosen: jax.Device) -> str:
    info = DeviceInfo(chosen)
    return f"{info} ({info.kind}) with jax {jax.__version__}"
