"""Sorts and random numbers, which have no public op and run under `pk.accelerate`."""

import math
from collections.abc import Callable

import jax
import numpy as np
import torch
from timing import PYTORCH

import portakern as pk

from .workload import Workload, beside_pytorch, jax_rivals, normal, random

Shape = tuple[int, ...]


def argsort(shape: Shape, values: int | None = None) -> Workload:
    """Of floats, or of integers below `values`, as a mixture of experts sorts its tokens."""
    keys = normal(*shape) if values is None else random.integers(0, values, shape, np.int32)
    forms = pk.accelerate(jax.numpy.argsort), jax.numpy.argsort, lambda x: x.argsort(stable=True)
    return beside_pytorch(forms, [keys], keys.size, False)


def _drawn(
    draw: Callable[[jax.Array], jax.Array], peer: Callable[[], torch.Tensor], shape: Shape
) -> Workload:
    """PyTorch draws other numbers."""
    rivals = jax_rivals(pk.accelerate(draw), draw, [[jax.random.PRNGKey(0)]]) | {PYTORCH: peer}
    return Workload(rivals, PYTORCH, math.prod(shape), 0, unchecked=(PYTORCH,))


def bernoulli(shape: Shape) -> Workload:
    def peer() -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bool).bernoulli_(0.9)

    return _drawn(lambda key: jax.random.bernoulli(key, 0.9, shape), peer, shape)


def gaussian(shape: Shape) -> Workload:
    return _drawn(lambda key: jax.random.normal(key, shape), lambda: torch.randn(shape), shape)
