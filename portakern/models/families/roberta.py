"""RoBERTa: BERT whose positions pass over the padding, with other names for its heads."""

from portakern.models.extend import ENCODER_CLASSES, Config, TextEncoderSettings, head_named
from portakern.models.families import bert

HEAD = {
    "pooler": "roberta.pooler.dense",
    "classifier": "classifier",
    "sentence_head.dense": "classifier.dense",
    "sentence_head.out": "classifier.out_proj",
    "transform": "lm_head.dense",
    "transform_norm": "lm_head.layer_norm",
    "head": "lm_head.decoder",
    "head_bias": "lm_head.bias",
}


def read(config: Config, vocabulary_size: int = 50265) -> TextEncoderSettings:
    settings = bert.read(
        config.under({"vocab_size": vocabulary_size}),
        padding_token=config.count("pad_token_id", 1, least=0),
        head_activation="gelu_exact",
        **({"has_pooler": False} if head_named(config) == ENCODER_CLASSES else {}),
    )
    if settings.context_length < 1:
        raise config.error("max_position_embeddings must be more than pad_token_id + 1.")
    return settings


FAMILY = bert.family("roberta", "Roberta", "roberta", read, HEAD)
