"""The device and the ops that `check` and `tune` work on."""

import argparse

import jax

from portakern._dispatch import registry
from portakern.device import DeviceInfo, resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: where JAX runs)")
    parser.add_argument(
        "--op",
        action="append",
        type=_op_name,
        metavar="NAME",
        help="only this op; may be repeated",
    )


def _op_name(name: str) -> str:
    """Not `choices`, which would load every package's ops whatever the command."""
    if name not in (known := sorted(registry.ops())):
        raise argparse.ArgumentTypeError(
            f"invalid choice: {name!r} (choose from {', '.join(known)})"
        )
    return name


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
