"""The `portakern` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from portakern._checkpoints.source import one_line
from portakern._cli import check, generate, info, quantize, serve, tune

_COMMANDS = {
    "generate": generate,
    "serve": serve,
    "quantize": quantize,
    "info": info,
    "check": check,
    "tune": tune,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="portakern", description="JAX kernels for every platform.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError, MemoryError, jax.errors.JaxRuntimeError) as error:
        # XLA's errors may hold a whole module.
        print(f"portakern: {one_line(error):.2000}", file=sys.stderr)
        return 1
    return status or 0


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"portakern: warning: {one_line(message)}", file=sys.stderr)
