"""Runs `portakern` in this process, with kernels whose results show which one ran."""

import contextlib
import io

import jax
import jax.numpy as jnp

import portakern as pk
from portakern._cli import main


def command(*arguments):
    """The exit status, and everything that was printed."""
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
    return status, output.getvalue()


def rms_norm(x, *, scale, epsilon, factor=1):
    """Right only where `factor` is 1."""
    wide = x.astype(jnp.float32)
    y = factor * wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)
    return (y if scale is None else y * scale).astype(x.dtype)


def register(name, forward=rms_norm, **fields):
    options = ("scale", "epsilon")
    pk.register("rms_norm", platform="cpu", name=name, forward=forward, options=options, **fields)
