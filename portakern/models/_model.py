"""What every family's module is made from."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from portakern._checkpoints.saved import codes
from portakern._checkpoints.tokenizer.files import Kept
from portakern.models._family import Config, Family
from portakern.models._registry import family_named
from portakern.nnx import Embed, GatedMLP, LayerNorm, Linear, MoE, RMSNorm

# These describe the files that a model came in, and not the model.
_OF_THE_FILES = ("quantization_config", "transformers_weights", "dtype", "torch_dtype", codes.KEY)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The family and the config that a model was built from, in a form that can be hashed."""

    model_type: str = ""
    config: str = dataclasses.field(default="{}", repr=False)
    texts: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def of(cls, family: Family, config: Config) -> "Origin":
        values = {key: x for key, x in config.values.items() if key not in _OF_THE_FILES}
        text = json.dumps(values, sort_keys=True)
        return cls(family.model_type, text, tuple(sorted(config.texts.items())))

    @property
    def family(self) -> Family:
        return family_named(self.model_type)


@dataclasses.dataclass(frozen=True)
class Remark:
    """Text that a model carries. Models that differ only in it share their compiled programs."""

    text: str = dataclasses.field(default="", compare=False)


class _NoKeys:
    def params(self) -> None:
        return None


def _type_only(key: None, shape: Sequence[int], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


class Parts:
    """Makes layers whose parameters are only types, for the loader to fill."""

    def __init__(
        self, dtype: Any, input_format: str | None, compute_format: str | None = None
    ) -> None:
        self.dtype, self.compute_format = dtype, compute_format
        self._common: dict[str, Any] = {"dtype": dtype, "rngs": _NoKeys()}
        formats = {"input_format": input_format, "compute_format": compute_format}
        self._weighted: dict[str, Any] = self._common | formats
        initializers = {"kernel_init": _type_only, "bias_init": _type_only}
        self._dense: dict[str, Any] = self._weighted | initializers
        initializers = {"router_init": _type_only, "expert_init": _type_only}
        self.expert_options: dict[str, Any] = self._weighted | initializers  # for `pk.nnx.MoE`

    def parameter(self, *shape: int) -> nnx.Param:
        return nnx.Param(_type_only(None, shape, "float32"))

    def embed(self, count: int, features: int) -> Embed:
        return Embed(count, features, embedding_init=_type_only, **self._weighted)

    def linear(self, in_features: int, out_features: int, use_bias: bool = False) -> Linear:
        return Linear(in_features, out_features, use_bias=use_bias, **self._dense)

    def rms_norm(self, features: int, epsilon: float, kind: type[RMSNorm] = RMSNorm) -> RMSNorm:
        return kind(features, epsilon=epsilon, scale_init=_type_only, **self._common)

    def layer_norm(self, features: int, epsilon: float, use_bias: bool = True) -> LayerNorm:
        initializers: dict[str, Any] = {"scale_init": _type_only, "bias_init": _type_only}
        return LayerNorm(
            features, epsilon=epsilon, use_bias=use_bias, **initializers, **self._common
        )

    def gated_mlp(
        self, features: int, hidden_features: int, activation: str, use_bias: bool = False
    ) -> GatedMLP:
        sizes = features, hidden_features
        return GatedMLP(*sizes, activation=activation, use_bias=use_bias, **self._dense)

    def experts(self, *sizes: int, kind: Any = MoE, **options: Any) -> Any:
        """Takes the arguments of `pk.nnx.MoE`, or of `kind`, a subclass of it."""
        return kind(*sizes, **self.expert_options, **options)


class Model(nnx.Module):
    """A model that `pk.models.load` made."""

    _unadapted = ("head",)  # for `pk.nnx.add_lora`

    def __init__(self, settings: Any, make: Parts) -> None:
        self._config, self.dtype = settings, make.dtype
        self._compute_format = make.compute_format
        # For `save` and `export`.
        self._tokenizer, self._origin, self._source = Kept(), Origin(), Remark()

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence may have, or None for a model of images."""
        return getattr(self._config, "context_length", None)

    @property
    def vocabulary_size(self) -> int | None:
        """How many tokens there are, or None for a model of images."""
        return getattr(self._config, "vocabulary_size", None)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end generation by default. Only a decoder has any."""
        return getattr(self._config, "stop_tokens", ())


def build(
    origin: Origin,
    settings: Any,
    dtype: Any,
    input_format: str | None = None,
    compute_format: str | None = None,
) -> Model:
    """A model with no values yet."""
    model = origin.family.module(settings, Parts(dtype, input_format, compute_format))
    if not isinstance(model, Model):
        raise ValueError(
            f"The module of the family {origin.model_type!r} must be a Model or a Decoder, got "
            f"{type(model).__name__}."
        )
    model._origin = origin
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"model must come from pk.models.load, got {type(model).__name__}.")
