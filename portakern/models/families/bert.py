"""BERT, bare or with a head for masked words, classes, tags or answers' spans."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from portakern.models.extend import (
    ENCODER_CLASSES,
    MASKED_WORDS,
    SENTENCE_MODULES,
    SENTENCE_PREFIX,
    SENTENCE_WEIGHTS,
    SPANS,
    TAGS,
    Config,
    Family,
    TextEncoder,
    TextEncoderSettings,
    Weight,
    block_rows,
    count_labels,
    head_named,
    read_activation,
    read_encoder,
    read_sentence,
)

_BLOCK = {
    **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_HAS_POOLER = "add_pooling_layer"
_PRETRAINING = "PreTraining"  # masked words, and a guess at the next sentence that is left out


def read(config: Config, **own: Any) -> TextEncoderSettings:
    config.refuse("is_decoder", "add_cross_attention")
    config.one_of("position_embedding_type", "absolute", ["absolute"])
    head = MASKED_WORDS if head_named(config) == _PRETRAINING else head_named(config)
    usual = {
        "vocabulary_size": config.count("vocab_size", 30522),
        "positions": config.count("max_position_embeddings", 512),
        "token_types": config.count("type_vocab_size", 2),
        "norm_first": False,
        "head": head,
        "labels": count_labels(config),
        "has_pooler": head == ENCODER_CLASSES or (head is None and config.flag(_HAS_POOLER, True)),
        "tied_embeddings": head == MASKED_WORDS and config.flag("tie_word_embeddings", True),
        "sentence": read_sentence(config, config.count("hidden_size", 768)),
        "head_activation": read_activation(config, "hidden_act", "gelu"),
    }
    return read_encoder(config, TextEncoderSettings, **usual | own)


def _weights(base: str, head: Mapping[str, Any]) -> Iterator[Weight]:
    yield Weight("embed", f"{base}.embeddings.word_embeddings", axes=("vocabulary", None))
    yield Weight("positions", f"{base}.embeddings.position_embeddings", quantize=False)
    yield Weight("token_types", f"{base}.embeddings.token_type_embeddings", quantize=False)
    yield Weight("embed_norm", f"{base}.embeddings.LayerNorm")
    names = {ours: f"{base}.encoder.layer.*.{theirs}" for ours, theirs in _BLOCK.items()}
    yield from block_rows("layers.*", names)
    yield Weight("head", head["head"], axes=(None, "vocabulary"), tied_to="embed")
    for path, name in {"spans": "qa_outputs", **head}.items():
        if path != "head":
            yield Weight(path, name, quantize=False)
    yield from SENTENCE_WEIGHTS


def family(model_type: str, kind: str, base: str, settings: Any, head: Mapping[str, Any]) -> Family:
    """`kind` starts the classes' names, and `base` the encoder's. `head` has the other layers'."""

    def fit(config: Config, names: Collection[str]) -> dict[str, Any]:
        """Many embedding models keep the config of the model that they were trained from."""
        named, has_pooler = head_named(config), "pooler.dense.weight" in names
        lacks_words = f"{head['transform']}.weight" not in names
        if named is None or (named in (MASKED_WORDS, _PRETRAINING) and lacks_words):
            return {"architectures": [f"{kind}Model"]} | (
                {} if has_pooler else {_HAS_POOLER: False}
            )
        return {"architectures": [f"{kind}For{MASKED_WORDS}"]} if named == _PRETRAINING else {}

    def ignored(settings: TextEncoderSettings) -> str:
        """Pretraining leaves heads in a file that its class does without."""
        unused = [r"embeddings\.(position|token_type)_ids$", r"^cls\.seq_relationship\."]
        if settings.head != MASKED_WORDS:
            unused.append(r"^(cls|lm_head)\.")
        elif settings.tied_embeddings:
            unused.append(r"\.decoder\.bias$")
        else:
            unused.append(rf"^{head['head_bias']}$")
        if not settings.has_pooler:
            unused.append(r"(^|\.)pooler\.")
        if settings.sentence.obstacle:
            unused.append(rf"^{SENTENCE_PREFIX}\.")
        return "|".join(unused)

    heads = MASKED_WORDS, ENCODER_CLASSES, TAGS, SPANS, _PRETRAINING
    return Family(
        model_type,
        [f"{kind}Model", *(f"{kind}For{name}" for name in heads)],
        settings,
        TextEncoder,
        tuple(_weights(base, head)),
        prefixes=(base,),
        ignored=ignored,
        files=(SENTENCE_MODULES,),
        fit=fit,
        is_headless=lambda settings: settings.head is None,
    )


FAMILY = family(
    "bert",
    "Bert",
    "bert",
    read,
    {
        "pooler": "bert.pooler.dense",
        "classifier": "classifier",
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "head_bias": "cls.predictions.bias",
    },
)
