"""Writes which built-in kernels accept each case into accepted_cases.txt.

Run it with the newest jax after adding a case or a kernel, and read the change: a name that leaves
a line is a kernel that has started to decline calls. Arguments pick the ops; the default is all.
"""

import collections
import contextlib
import re
import sys
from pathlib import Path
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from portakern._backends.cuda.nvrtc import compiler, launcher
from portakern._dispatch import registry
from portakern._dispatch.explain import decisions
from portakern._trials import run, table
from portakern._trials.case import is_traced

FILE = Path(__file__).with_suffix(".txt")
HEADER = """\
# Written by accepted_cases.py. Under each op, a line is CASE(dtypes): the kernels that accept it.
# A kernel that accepts only some of those dtypes lists them.
"""
SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float64": "f64"}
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
    """Each kernel that could run the case."""
    made = case.draw().made
    arrays = {name: value for name, value in made.items() if is_traced(value)}
    call = jax.jit(lambda arrays: case.function(**made | arrays, implementation=None))
    for platform in platforms:
        found = (each for _, each, _ in decisions(call, (arrays,), platform, CHIPS[platform]))
        if choice := next((each.choice for each in found if each.op == case.op), None):
            yield from (k for k, why in choice.rejected.items() if why.endswith("has priority"))
            yield from [choice.kernel.name] if choice.kernel else []


def lines_of(name):
    op = registry.ops()[name]
    platforms = {platform for platform, _ in registry.kernels(op)}
    cases = collections.defaultdict(list)
    for case in table._all_cases(op) if platforms else ():
        with run._context(case, None), with_nvidias_libraries():
            cases[case.name].append((SHORT[case.dtype], set(accepting(case, platforms))))
    return [_line(case, rows) for case, rows in sorted(cases.items())]


def _line(case, rows):
    words = [f"{case}({','.join(dtype for dtype, _ in rows)}):"]
    for kernel in sorted(set().union(*(kernels for _, kernels in rows))):
        dtypes = [dtype for dtype, kernels in rows if kernel in kernels]
        words.append(kernel if len(dtypes) == len(rows) else f"{kernel}({','.join(dtypes)})")
    return " ".join(words)


def pinned():
    """Each op's lines."""
    sections = re.findall(r"^\[(\w+)\]\n((?:.+\n)*)", FILE.read_text(), re.M)
    return {op: body.splitlines() for op, body in sections}


if __name__ == "__main__":
    found = pinned() if sys.argv[1:] else {}
    found |= {op: lines_of(op) for op in sys.argv[1:] or registry.ops()}
    sections = ("\n".join([f"[{op}]", *lines, ""]) for op, lines in sorted(found.items()))
    FILE.write_text("\n".join([HEADER, *sections]))
