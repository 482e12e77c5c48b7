"""Calls the handlers in swish.cc, which is built into swish.so beside this file."""

import ctypes
import functools
from pathlib import Path

import jax
import numpy as np


def supports(call):
    x, w = call.arrays
    if not x.dtype == w.dtype == np.float32:
        return "it takes only float32"
    return None if w.ndim == 2 else "it takes one weight"


def forward(x, w, *, beta):
    out = jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[1]), x.dtype)
    return jax.ffi.ffi_call(_target("swish_forward"), out)(x, w, beta=np.float32(beta))


def backward(cotangent, saved, x, w, *, beta):
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, w)]
    return jax.ffi.ffi_call(_target("swish_backward"), types)(
        cotangent, x, w, beta=np.float32(beta)
    )


@functools.cache
def _target(handler):
    library = ctypes.CDLL(Path(__file__).with_name("swish.so"))
    jax.ffi.register_ffi_target(name := f"portakern_{handler}", jax.ffi.pycapsule(library[handler]))
    return name
