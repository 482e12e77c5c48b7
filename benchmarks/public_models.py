"""Accelerates models that others wrote, unedited, from checkouts of Flax and of Bonsai.

    python benchmarks/public_models.py --flax path/to/flax --bonsai path/to/bonsai [--size 16]

For each it compares values and gradients, counts the attentions that were found and the share of
the parameters that `quantize_weights` can hand to the ops, and times both forms in turns.
"""

import argparse
import collections
import dataclasses
import functools
import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from flax import nnx

import portakern as pk

LAYERS, HEADS, BATCH = 2, 4, 2


@dataclasses.dataclass(frozen=True)
class Size:
    features: int
    tokens: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.features // HEADS

    @property
    def pixels(self) -> int:
        return 8 * math.isqrt(self.tokens)

    def text(self) -> np.ndarray:
        """The first sequence is padded on the left, which hides some rows wholly."""
        tokens = np.random.default_rng(0).integers(1, self.vocabulary, (BATCH, self.tokens))
        tokens[0, :2] = 0
        return tokens.astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Case:
    """`function(weights, *inputs)` is a tree of float arrays."""

    function: Callable[..., Any]
    weights: Any
    inputs: tuple[Any, ...]
    attentions: int = LAYERS
    tolerance: float = 1e-4


def _imported(path: Path) -> Any:
    """One file, without its package's other models and what they depend on."""
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _filled(types: Any) -> Any:
    random = np.random.default_rng(0)

    def fill(leaf: Any) -> Any:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        spread = math.sqrt(max(leaf.shape[-1:], default=1) / math.prod(leaf.shape))
        return jnp.asarray((0.5 * spread * random.standard_normal(leaf.shape)).astype(leaf.dtype))

    return jax.tree.map(fill, types)


def _nnx_case(
    make: Callable[..., Any], call: Callable[..., Any], *inputs: Any, **more: Any
) -> Case:
    model = nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0)))
    model.eval()
    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    rest = _filled(rest)

    def function(weights: Any, *inputs: Any) -> Any:
        return call(nnx.merge(graph, weights, rest, copy=True), *inputs)

    return Case(function, _filled(weights), inputs, **more)


def _image(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((BATCH, *shape), np.float32)


def gemma(flax: Path, size: Size, *, decode: bool = False, keeps_cache: bool = False) -> Case:
    sys.path.insert(0, str(flax / "examples/gemma"))
    source = _imported(flax / "examples/gemma/transformer.py")
    kinds = source.modules.AttentionType
    config = source.TransformerConfig(
        *(LAYERS, size.vocabulary, size.features, 4 * size.features, HEADS, size.head, 2),
        final_logit_softcap=30.0,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        attention_types=(kinds.LOCAL_SLIDING, kinds.GLOBAL),
        attn_logits_soft_cap=50.0,
        use_qk_norm=True,
        sliding_window_size=size.tokens // 2,
    )

    def call(model: Any, tokens: Any, cache: Any) -> Any:
        positions = source.build_positions_from_mask(tokens > 0)
        mask = source.make_causal_attn_mask(tokens > 0)
        if decode:
            logits, new = model(tokens[:, -1:], positions[:, -1:], cache, mask[:, -1:])
            return logits, [(layer["k"], layer["v"]) for layer in new.values() if keeps_cache]
        return model(tokens, positions, None, mask)[0]

    entries = _image(size.tokens, 2, size.head)
    layer = {"k": entries, "v": entries, "end_index": np.full(BATCH, size.tokens - 1, np.int32)}
    cache = {f"layer_{index}": layer for index in range(LAYERS)} if decode else None
    return _nnx_case(functools.partial(source.Transformer, config), call, size.text(), cache)


def lm1b(flax: Path, size: Size) -> Case:
    source = _imported(flax / "examples/lm1b/models.py")
    widths = {"emb_dim": size.features, "qkv_dim": size.features, "mlp_dim": 4 * size.features}
    config = source.TransformerConfig(
        *(size.vocabulary, size.vocabulary),
        **widths,
        num_heads=HEADS,
        num_layers=LAYERS,
        max_len=size.tokens,
        deterministic=True,
    )
    model = source.TransformerLM(config)
    types = jax.eval_shape(model.init, jax.random.key(0), size.text())
    return Case(model.apply, _filled(source.nn.unbox(types)), (size.text(),))


def _bonsai(bonsai: Path, name: str) -> Any:
    sys.path.insert(0, str(bonsai))
    return _imported(bonsai / "bonsai/models" / name / "modeling.py")


def qwen3(bonsai: Path, size: Size) -> Case:
    source = _bonsai(bonsai, "qwen3")
    config = source.ModelConfig(
        *(LAYERS, size.vocabulary, size.features, 3 * size.features, HEADS, size.head, 2),
        *(1_000_000, 8, 1e4, 1e-6, False),
    )

    def call(model: Any, tokens: Any) -> Any:
        cache = source.init_cache(config, BATCH, size.tokens, 0, jnp.float32)
        return model(tokens, cache=cache, segment_ids=1 * (tokens != 0))

    return _nnx_case(functools.partial(source.Qwen3, config), call, size.text())


def vit(bonsai: Path, size: Size) -> Case:
    source = _bonsai(bonsai, "vit")
    config = dataclasses.replace(
        source.ModelConfig.vit_p16_224(),
        image_size=(size.pixels, size.pixels),
        patch_size=(8, 8),
        hidden_dim=size.features,
        num_heads=HEADS,
        mlp_dim=4 * size.features,
        num_layers=LAYERS,
    )
    make = functools.partial(source.ViTClassificationModel, config)
    return _nnx_case(make, lambda m, x: m(x, rngs=None), _image(size.pixels, size.pixels, 3))


def dinov3(bonsai: Path, size: Size) -> Case:
    source = _bonsai(bonsai, "dinov3")
    config = source.ModelConfig((8, 8), size.features, 4 * size.features, LAYERS, HEADS)
    return _nnx_case(
        functools.partial(source.Dinov3ViTModel, config),
        lambda model, x: model(x)["last_hidden_state"],
        _image(3, size.pixels, size.pixels),
        tolerance=1e-2,  # It rounds its queries and keys to bfloat16.
    )


def umt5(bonsai: Path, size: Size) -> Case:
    source = _bonsai(bonsai, "umt5")
    config = source.ModelConfig(
        size.vocabulary, size.features, size.head, 2 * size.features, LAYERS, LAYERS, HEADS
    )

    def call(model: Any, tokens: Any) -> Any:
        return model.lm_head(model(tokens, tokens != 0, tokens, 1 * (tokens != 0)))

    make = functools.partial(source.UMT5Model, config)
    return _nnx_case(make, call, size.text(), attentions=3 * LAYERS)


MODELS = {
    "gemma": ("flax", gemma),
    "gemma decoding": ("flax", functools.partial(gemma, decode=True, keeps_cache=True)),
    "gemma decoding, new cache unused": ("flax", functools.partial(gemma, decode=True)),
    "lm1b": ("flax", lm1b),
    **{make.__name__: ("bonsai", make) for make in (qwen3, vit, dinov3, umt5)},
}


def _share(case: Case) -> float:
    types = jax.eval_shape(lambda: case.weights)
    packed = pk.quantize_weights(case.function, types, *case.inputs, format="int8")
    leaves = jax.tree.leaves(packed, lambda leaf: isinstance(leaf, pk.QuantizedArray))
    sizes = [(math.prod(leaf.shape), isinstance(leaf, pk.QuantizedArray)) for leaf in leaves]
    return sum(size for size, is_taken in sizes if is_taken) / sum(size for size, _ in sizes)


def _uneven(like: Any) -> Any:
    return jnp.cos(jnp.arange(like.size, dtype=like.dtype)).reshape(like.shape)


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def both(weights: Any, *inputs: Any) -> Any:
        out, pull = jax.vjp(lambda weights: function(weights, *inputs), weights)
        return out, pull(jax.tree.map(_uneven, out))

    return both


def _error(got: Any, wanted: Any) -> float:
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (got, wanted))
    return float(np.abs(a - b).max() / np.abs(b).max())


def measure(case: Case, rounds: int) -> bool:
    """Prints one model's line, and says whether it meets the marks other than speed."""
    fast, arguments = pk.accelerate(case.function), (case.weights, *jax.device_put(case.inputs))
    report = fast.report(*arguments)
    found = collections.Counter(finding.op for finding in report.changed)["dot_product_attention"]
    forms = {"plain": case.function, "accelerated": fast}
    trained = {name: jax.jit(_with_gradients(form)) for name, form in forms.items()}
    errors = list(map(_error, trained["accelerated"](*arguments), trained["plain"](*arguments)))
    share = _share(case)
    print(
        f"  {found} of {case.attentions} attentions, {share:.1%} of the parameters, "
        f"errors {errors[0]:.0e} in values and {errors[1]:.0e} in gradients"
    )
    for finding in dict.fromkeys(report.left):
        print(f"  left {finding}")
    works = {"forward": {name: jax.jit(form) for name, form in forms.items()}, "gradient": trained}
    for work, compiled in works.items() if rounds else ():
        rivals = {n: lambda f=f: jax.block_until_ready(f(*arguments)) for n, f in compiled.items()}
        plain, ours = timing.in_turns(rivals, rounds).values()
        print(
            f"  {work}: {plain.median * 1e3:.3f} ms plain, {ours.median * 1e3:.3f} ms accelerated, "
            f"{plain.median / ours.median:.2f}x (spread {max(plain.spread, ours.spread):.0%})"
        )
    return found == case.attentions and share >= 0.95 and all(e < case.tolerance for e in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", help="run the models whose names hold any of these")
    parser.add_argument("--flax", type=Path, help="a checkout of github.com/google/flax")
    parser.add_argument("--bonsai", type=Path, help="a checkout of github.com/jax-ml/bonsai")
    parser.add_argument("--size", type=int, default=1, help="times 64 features and 16 tokens")
    parser.add_argument("--rounds", type=int, default=9, help="0 skips the timing")
    arguments = parser.parse_args()
    size = Size(*(arguments.size * unit for unit in (64, 16, 256)))
    chosen = {
        name: functools.partial(make, getattr(arguments, checkout), size)
        for name, (checkout, make) in MODELS.items()
        if getattr(arguments, checkout) and any(part in name for part in arguments.only or [""])
    }
    if not chosen:
        parser.error(f"give --flax or --bonsai, and any of: {', '.join(MODELS)}")
    print(f"{timing.machine()}\n{size}")
    failed = []
    for name, make in chosen.items():
        print(name, flush=True)
        failed += [] if measure(make(), arguments.rounds) else [name]
    if failed:
        sys.exit(f"Short of the marks: {', '.join(failed)}")


if __name__ == "__main__":
    main()
