"""How a sentence-transformers checkpoint makes one vector of a text."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from flax import nnx

from portakern._checkpoints.sentence import MODULES, OVERALL, TRANSFORMER, Module
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import out_of_reach
from portakern._checkpoints.tokenizer.files import SETTINGS, length_limit
from portakern._ops.arguments import accumulator
from portakern.models._family import Config, Weight
from portakern.models._model import Parts

PREFIX = "sentence_modules"  # the list of the modules that have weights
WEIGHTS = tuple(
    Weight(f"{PREFIX}.*.{name}", f"{PREFIX}.*.{name}", quantize=False)
    for name in ("linear", "residual", "norm")
)
# Each mode's flag in older files. Several modes' results are joined in this order.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
# By the names of PyTorch's classes, which are made with their default arguments.
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "Sigmoid": jax.nn.sigmoid,
    "ReLU": jax.nn.relu,
    "LeakyReLU": jax.nn.leaky_relu,
    "GELU": functools.partial(jax.nn.gelu, approximate=False),
    "SiLU": jax.nn.silu,
    "ELU": jax.nn.elu,
    "SELU": jax.nn.selu,
    "Mish": jax.nn.mish,
    "Softplus": jax.nn.softplus,
}
# The first module's keys that we have in one form only.
_FIXED = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
# These change only the speed, or only the vectors of `encode_query` and `encode_document`.
_HARMLESS = ("unpad_inputs", "backend", "query_length", "document_length")
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")


@dataclasses.dataclass(frozen=True)
class Step:
    """A module that follows the pooling."""

    kind: str
    in_features: int
    out_features: int
    use_bias: bool = False
    activation: str = "Identity"
    use_residual: bool = False


@dataclasses.dataclass(frozen=True)
class SentenceSettings:
    # As in sentence-transformers, these two prompts are empty unless the checkpoint has them.
    prompts: tuple[tuple[str, str], ...] = (("query", ""), ("document", ""))
    default_prompt_name: str | None = None
    lower_case: bool = False
    max_length: int | None = None
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    steps: tuple[Step, ...] = ()
    truncate_dim: int | None = None
    obstacle: str | None = None  # The model is still of use without its embeddings.


class Dense(nnx.Module):
    def __init__(self, step: Step, make: Parts) -> None:
        sizes = step.in_features, step.out_features
        self.activation, self.use_residual = step.activation, step.use_residual
        self.linear = make.linear(*sizes, step.use_bias)
        is_projected = step.use_residual and step.in_features != step.out_features
        self.residual = make.linear(*sizes) if is_projected else nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _ACTIVATIONS[self.activation](self.linear(x).astype(x.dtype))
        if not self.use_residual:
            return y
        return y + (x if self.residual is None else self.residual(x))


class Norm(nnx.Module):
    def __init__(self, step: Step, make: Parts) -> None:
        self.norm = make.layer_norm(step.in_features, 1e-5)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(x).astype(x.dtype)


def weighted_modules(settings: SentenceSettings, make: Parts) -> list[Dense | Norm]:
    steps = (step for step in settings.steps if step.kind != "Normalize")
    return [(Dense if step.kind == "Dense" else Norm)(step, make) for step in steps]


def sentence_vectors(
    settings: SentenceSettings,
    modules: Iterable[Dense | Norm],
    x: jax.Array,
    is_real: jax.Array,
    prompt_length: jax.Array | int,
) -> jax.Array:
    """[B, D] in float32, from states [B, T, D] and booleans [B, T]."""
    ranks = is_real.cumsum(1)
    places = (ranks > 0).cumsum(1)[..., None]
    is_pooled = (is_real & (ranks > (0 if settings.include_prompt else prompt_length)))[..., None]
    x = jnp.where(is_pooled, x.astype(accumulator(x)), 0)
    x = jnp.concatenate([_pooled(mode, x, is_pooled, places) for mode in settings.modes], 1)
    remaining = iter(modules)
    for step in settings.steps:
        x = _normalised(x) if step.kind == "Normalize" else next(remaining)(x)
    return jnp.where(is_real.any(1, keepdims=True), x, 0)[:, : settings.truncate_dim]


def _normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(1, keepdims=True).clip(min=1e-24))


def _pooled(mode: str, x: jax.Array, is_pooled: jax.Array, places: jax.Array) -> jax.Array:
    count = is_pooled.sum(1).clip(min=1)
    if mode == "max":
        return jnp.where(is_pooled.any(1), jnp.where(is_pooled, x, -jnp.inf).max(1), 0)
    if mode in ("mean", "mean_sqrt_len_tokens"):
        return x.sum(1) / (count if mode == "mean" else jnp.sqrt(count))
    if mode == "weightedmean":
        weights = is_pooled * places
        return (x * weights).sum(1) / weights.sum(1).clip(min=1)
    return jnp.where(is_pooled.cumsum(1) == (1 if mode == "cls" else count[:, None]), x, 0).sum(1)


def modules_in(config: Config) -> list[Module]:
    return [Module.of(entry) for entry in config.listed(MODULES)]


def read_sentence(config: Config, features: int) -> SentenceSettings:
    """Without modules.json, sentence-transformers takes the mean and reads no other file."""
    if config.not_fetched:
        return SentenceSettings(obstacle=out_of_reach(config.not_fetched))
    if not (modules := modules_in(config)):
        return SentenceSettings()
    try:
        # The message is a setting, which must not depend on where the files lie.
        return _read(dataclasses.replace(config, path="config.json"), modules, features)
    except ValueError as error:
        return SentenceSettings(obstacle=str(error))


def _read(config: Config, modules: list[Module], features: int) -> SentenceSettings:
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
        raise ValueError(
            f"{MODULES} lists {', '.join(kinds):.200}, but must list a Transformer, a Pooling and "
            f"then only {', '.join(_AFTER_POOLING)}."
        )
    if modules[0].folder:
        raise ValueError(f"{MODULES} has the Transformer in the subfolder {modules[0].folder}.")
    overall = config.file(OVERALL)
    overall.one_of("model_type", "SentenceTransformer", ["SentenceTransformer"])
    prompts, default_prompt_name = _prompts(overall)
    transformer = config.file(next((x for x in TRANSFORMER if x in config.texts), TRANSFORMER[0]))
    pooling = _file_of(config, modules[1])
    modes = _modes(pooling)
    steps, features = [], features * len(modes)
    for module in (module for module in modules[2:] if module.kind != "Dropout"):
        steps.append(step := _step(module.kind, _file_of(config, module), features))
        features = step.out_features
    is_cut = overall.get("truncate_dim") is not None
    return SentenceSettings(
        prompts=tuple(prompts.items()),
        default_prompt_name=default_prompt_name,
        lower_case=transformer.flag("do_lower_case"),
        max_length=_max_length(transformer) or length_limit(config.file(SETTINGS)),
        modes=modes,
        include_prompt=pooling.flag("include_prompt", True),
        steps=tuple(steps),
        truncate_dim=overall.count("truncate_dim") if is_cut else None,
    )


def _file_of(config: Config, module: Module) -> Settings:
    if module.config not in config.texts and module.has_weights:
        raise ValueError(
            f"{module.config} or {module.weights} is missing. Pickled weights such as "
            "pytorch_model.bin are never read."
        )
    if module.config not in config.texts and module.kind == "Pooling":
        raise ValueError(f"{module.config} is missing.")
    return config.file(module.config)


def _prompts(overall: Settings) -> tuple[dict[str, str], str | None]:
    given, prompts = overall.section("prompts"), dict(SentenceSettings().prompts)
    for name in given.values:
        prompts[name] = given.expect(name, "", lambda text: isinstance(text, str), "text")
    if overall.get("default_prompt_name") is None:
        return prompts, None
    return prompts, overall.one_of("default_prompt_name", None, prompts)


def _max_length(transformer: Settings) -> int | None:
    """It also refuses each key that would change the vectors in a way that we lack."""
    for key, value in _FIXED.items():
        transformer.expect(key, value, functools.partial(operator.eq, value), repr(value))
    processing = transformer.section("processing_kwargs")
    text = processing.section("text")
    read = ("max_seq_length", "do_lower_case", "processing_kwargs", *_FIXED, *_HARMLESS)
    transformer.refuse(*sorted(transformer.values.keys() - set(read)))
    processing.refuse("common")
    if others := text.values.keys() - {"max_length", "padding"}:
        raise text.error(f"{min(others)} is not supported.")
    return length_limit(text, "max_length") or length_limit(transformer, "max_seq_length")


def _modes(pooling: Settings) -> tuple[str, ...]:
    def listed(modes: object) -> list[object]:
        return modes if isinstance(modes, list) else [modes]

    modes = pooling.expect(
        "pooling_mode",
        [mode for mode, flag in _FLAGS.items() if pooling.flag(f"pooling_mode_{flag}")] or "mean",
        lambda modes: modes and all(mode in list(_FLAGS) for mode in listed(modes)),
        f"one or more of {', '.join(_FLAGS)}",
    )
    return tuple(map(str, listed(modes)))


def _step(kind: str, file: Settings, features: int) -> Step:
    for key in ("module_input_name", "module_output_name"):
        file.one_of(key, "sentence_embedding", ["sentence_embedding"])
    if kind == "Normalize":
        return Step(kind, features, features)
    key = "in_features" if kind == "Dense" else "dimension"
    file.expect(key, None, lambda size: size == features, f"{features}, the size of its input")
    if kind == "LayerNorm":
        return Step(kind, features, features)
    activation = file.expect(
        "activation_function",
        "torch.nn.Tanh",
        lambda x: str(x).startswith("torch.") and x.rpartition(".")[2] in _ACTIVATIONS,
        f"one of torch.nn's {', '.join(_ACTIVATIONS)}",
    )
    return Step(
        kind,
        features,
        file.count("out_features"),
        use_bias=file.flag("bias", True),
        activation=activation.rpartition(".")[2],
        use_residual=file.flag("use_residual"),
    )
