"""One training step of SmolLM2-135M with AdamW, beside PyTorch with Transformers.

`run.py training` runs it.
"""

import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

MODEL, TOKENS, LEARNING_RATE = "HuggingFaceTB/SmolLM2-135M", 2048, 1e-5
Step = Callable[[], float]


def _plain_loss(model: Any, tokens: Any) -> Any:
    """The same model and parameters, with no portakern op."""
    import plain_decoder

    return plain_decoder.Decoder().loss(plain_decoder.weights_of(model), tokens)


def _accelerated_loss(model: Any, tokens: Any) -> Any:
    import portakern as pk

    return pk.accelerate(_plain_loss)(model, tokens)


def _jax_step(
    tokens: np.ndarray,
    dtype: str,
    kernel: str | None = None,
    function: Any = None,
    compute_format: str | None = None,
) -> Step:
    import jax
    import optax

    import portakern as pk

    model = pk.models.load(MODEL, device="cpu", dtype=dtype, compute_format=compute_format)
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=0.01)
    # Unless the step count is placed as a result is, the second step would compile again.
    state = [model, jax.device_put(optimizer.init(model), jax.devices("cpu")[0])]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(model: Any, moments: Any, tokens: Any) -> Any:
        with pk.use(kernel):
            loss, gradients = jax.value_and_grad(function or type(model).loss)(model, tokens)
        updates, moments = optimizer.update(gradients, moments, model)
        return loss, optax.apply_updates(model, updates), moments

    def step() -> float:
        loss, *state[:] = jax.block_until_ready(update(*state, tokens))
        return float(loss)

    return step


def _torch_step(tokens: np.ndarray, dtype: str) -> Step:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    batch = torch.tensor(tokens)

    def step() -> float:
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


_STEPS: dict[str, Callable[[np.ndarray, str], Step]] = {
    "portakern": _jax_step,
    "portable": functools.partial(_jax_step, kernel="xla"),
    "plain JAX": functools.partial(_jax_step, function=_plain_loss),
    "accelerated": functools.partial(_jax_step, function=_accelerated_loss),
    "bfloat16": functools.partial(_jax_step, compute_format="bfloat16"),
    "int8": functools.partial(_jax_step, compute_format="int8"),
    "PyTorch": _torch_step,
}


def _serve(name: str, dtype: str) -> None:
    step = _STEPS[name](np.random.default_rng(0).integers(0, 49152, (1, TOKENS)), dtype)
    for _ in sys.stdin:
        loss = step()
        # Linux's own figure, since `getrusage` would count the parent's peak too.
        peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        print(loss, int(peak) * 1024, flush=True)


class Trainer:
    """Trains in a process that imports only its own libraries, so that the peak is its own."""

    def __init__(self, name: str, dtype: str) -> None:
        self.losses: list[float] = []
        self.peak_bytes = 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, __file__, name, dtype]
        self.process = subprocess.Popen(command, text=True, **pipes)

    def __call__(self) -> None:
        print(file=self.process.stdin, flush=True)
        loss, peak = self.process.stdout.readline().split()
        self.losses.append(float(loss))
        self.peak_bytes = int(peak)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
