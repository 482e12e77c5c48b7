"""/v1/embeddings."""

import base64
from typing import Any

import numpy as np

from portakern._server.bodies import Embeddings, rows_of
from portakern._server.errors import ApiError
from portakern._server.served import Served
from portakern.models import embed

_MOST_INPUTS = 2048


def embeddings(served: Served, body: Embeddings) -> dict[str, Any]:
    served.adapter_for(body.model)
    if served.engine is not None:
        raise ApiError(f"{served.name} is not a text encoder, so it has no embeddings.", "model")
    texts = rows_of(body.input)
    if len(texts) > _MOST_INPUTS or not isinstance(texts[0], str):
        # Clients that send tokens send OpenAI's, which would give wrong vectors.
        raise ApiError(
            f"input must be a text or up to {_MOST_INPUTS} of them, and not tokens.", "input"
        )
    vectors = np.asarray(embed(served.model, texts, tokenizer=served.tokenizer), "<f4")
    if body.dimensions not in (None, vectors.shape[1]):
        raise ApiError(f"dimensions can only be the model's own, {vectors.shape[1]}.", "dimensions")
    is_packed = body.encoding_format == "base64"
    rows = (
        base64.b64encode(row.tobytes()).decode() if is_packed else row.tolist() for row in vectors
    )
    count = sum(len(served.tokenizer.encode(text)) for text in texts)
    served.metrics.tokens.labels("prompt").inc(count)
    return {
        "object": "list",
        "model": served.name,
        "data": [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(rows)],
        "usage": {"prompt_tokens": count, "total_tokens": count},
    }
