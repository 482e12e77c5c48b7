"""One float32 training step of SmolLM2-135M with AdamW, beside PyTorch with Transformers.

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
    import jax
    import jax.numpy as jnp
    import optax

    config, length = model._config, tokens.shape[1]
    half = config.head_dim // 2
    angles = np.arange(length)[:, None, None] * config.rope["rope_theta"] ** -(
        np.arange(half) / half
    )
    cos, sin = np.cos(angles), np.sin(angles)

    def norm(layer: Any, x: Any) -> Any:
        mean_square = jnp.square(x).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + config.epsilon) * layer.scale[...]

    def rope(x: Any) -> Any:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    embedding = model.embed.embedding[...]
    x = embedding[tokens]
    for block in model.layers:
        attention, mlp, y = block.attention, block.mlp, norm(block.attention_norm, x)
        query, key, value = (
            (y @ layer.kernel[...]).reshape(1, length, -1, config.head_dim)
            for layer in (attention.query, attention.key, attention.value)
        )
        y = jax.nn.dot_product_attention(rope(query), rope(key), value, is_causal=True)
        x += y.reshape(x.shape) @ attention.out.kernel[...]
        y = norm(block.mlp_norm, x)
        x += jax.nn.silu(y @ mlp.gate.kernel[...]) * (y @ mlp.up.kernel[...]) @ mlp.down.kernel[...]
    logits = norm(model.norm, x)[:, :-1] @ embedding.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _jax_step(tokens: np.ndarray, kernel: str | None = None, plain: bool = False) -> Step:
    import jax
    import optax

    import portakern as pk

    model = pk.models.load(MODEL, device="cpu", dtype="float32")
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=0.01)
    state = [model, optimizer.init(model)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(model: Any, moments: Any, tokens: Any) -> Any:
        with pk.use(kernel):
            loss, gradients = jax.value_and_grad(_plain_loss if plain else type(model).loss)(
                model, tokens
            )
        updates, moments = optimizer.update(gradients, moments, model)
        return loss, optax.apply_updates(model, updates), moments

    def step() -> float:
        loss, *state[:] = jax.block_until_ready(update(*state, tokens))
        return float(loss)

    return step


def _torch_step(tokens: np.ndarray) -> Step:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    batch = torch.tensor(tokens)

    def step() -> float:
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


_STEPS: dict[str, Callable[[np.ndarray], Step]] = {
    "portakern": _jax_step,
    "portable": functools.partial(_jax_step, kernel="xla"),
    "plain JAX": functools.partial(_jax_step, plain=True),
    "PyTorch": _torch_step,
}


def _serve(name: str) -> None:
    step = _STEPS[name](np.random.default_rng(0).integers(0, 49152, (1, TOKENS)))
    for _ in sys.stdin:
        loss = step()
        # Linux's own figure, since `getrusage` would count the parent's peak too.
        peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        print(loss, int(peak) * 1024, flush=True)


class Trainer:
    """Trains in a process that imports only its own libraries, so that the peak is its own."""

    def __init__(self, name: str) -> None:
        self.losses: list[float] = []
        self.peak_bytes = 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, __file__, name], text=True, **pipes)

    def __call__(self) -> None:
        print(file=self.process.stdin, flush=True)
        loss, peak = self.process.stdout.readline().split()
        self.losses.append(float(loss))
        self.peak_bytes = int(peak)


if __name__ == "__main__":
    _serve(sys.argv[1])
