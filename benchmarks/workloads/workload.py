"""What a workload is: the same data and work for portakern, plain JAX and a peer."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
import torch
from timing import OURS, PLAIN, PORTABLE, PYTORCH

import portakern as pk

# Weights are rotated through this many bytes, so that no cache holds them between calls.
_ROTATED_BYTES = 256 << 20
random = np.random.default_rng(0)


@dataclasses.dataclass
class Workload:
    """Each rival's first call takes the same inputs, and returns arrays that must agree."""

    rivals: dict[str, Callable[[], Any]]
    peer: str
    flops: float
    bytes_read: float
    tolerance: float = 1e-4
    arithmetic: str = "float32"  # whose limit applies
    # Turns the peer's results to JAX's layout, outside the timing.
    from_peer: Callable[[Any], Any] = lambda array: array
    unchecked: tuple[str, ...] = ()  # rivals that compute something simpler

    def check(self, names: Iterable[str]) -> None:
        """Raises unless each of these rivals agrees with plain JAX."""
        wanted = jax.tree.leaves(self.rivals[PLAIN]())
        for name in set(names) - {PLAIN}:
            arrays = jax.tree.leaves(self.rivals[name]())
            if name in self.unchecked:
                continue
            arrays = map(self.from_peer, arrays) if name == self.peer else arrays
            for pair in zip(arrays, wanted, strict=True):
                got, right = (np.asarray(array).astype(np.float64) for array in pair)
                if (
                    not (error := np.linalg.norm(got - right) / np.linalg.norm(right))
                    < self.tolerance
                ):
                    raise RuntimeError(f"{name} is {error:.1e} from plain JAX.")

    def time(self, names: Iterable[str], rounds: int) -> dict[str, timing.Timing]:
        rivals = {name: self.rivals[name] for name in names}
        self.check(rivals)
        return timing.in_turns(rivals, rounds, warm_up=False)


def normal(*shape: int, scale: float = 1) -> np.ndarray:
    return random.standard_normal(shape, np.float32) * np.float32(scale)


def rotating(function: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> Callable[[], Any]:
    turns = itertools.cycle(inputs)
    return lambda: function(*next(turns))


def copies_of(nbytes: int) -> range:
    return range(min(-(-_ROTATED_BYTES // nbytes), 64))


def jax_rivals(ours: Any, plain: Any, inputs: Sequence[Sequence[Any]]) -> dict[str, Any]:
    inputs = jax.tree.map(jnp.array, inputs)

    def rival(function: Any, kernel: str | None) -> Callable[[], Any]:
        @jax.jit
        def run(*arrays: Any) -> Any:
            with pk.use(kernel):
                return function(*arrays)

        return rotating(lambda *a: jax.block_until_ready(run(*a)), inputs)

    return {OURS: rival(ours, None), PORTABLE: rival(ours, "xla"), PLAIN: rival(plain, None)}


def with_gradients(function: Any, count: int) -> Any:
    """The last argument is the cotangent."""

    def run(*arrays: Any) -> Any:
        out, pull_back = jax.vjp(lambda *a: function(*a, *arrays[count:-1]), *arrays[:count])
        return out, *pull_back(arrays[-1])

    return run


def torch_with_gradients(function: Any, count: int) -> Any:
    def run(*tensors: Any) -> Any:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        out = function(*inputs, *tensors[count:-1])
        return out.detach(), *torch.autograd.grad(out, inputs, tensors[-1])

    return run


def beside_pytorch(
    forms: Sequence[Callable[..., Any]], arrays: Sequence[np.ndarray], flops: float, backward: bool
) -> Workload:
    """`forms` are ours, plain JAX's and PyTorch's. `flops` counts the forward pass."""
    (ours, plain, peer), count = forms, len(arrays)
    if backward:
        arrays = [*arrays, normal(*jax.eval_shape(plain, *arrays).shape)]
        ours, plain = with_gradients(ours, count), with_gradients(plain, count)
        peer = torch_with_gradients(peer, count)
    rivals = jax_rivals(ours, plain, [arrays])
    rivals[PYTORCH] = rotating(peer, [list(map(torch.tensor, arrays))])
    nbytes = sum(array.nbytes for array in arrays)
    return Workload(rivals, PYTORCH, flops * (3 if backward else 1), nbytes)
