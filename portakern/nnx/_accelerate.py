"""Moves an existing model onto the kernels."""

from flax import nnx

from portakern.nnx._attention import MultiHeadAttention, attention_fn
from portakern.nnx._convert import convert
from portakern.nnx._report import Report
from portakern.nnx._survey import survey


def accelerate(model: nnx.Module) -> Report:
    """Turns Flax's layers in `model` into portakern's, in place.

    Variables, their paths and references to the layers stay as they are, so checkpoints and
    optimizer states still fit. A layer with an argument that the kernels cannot honour is left
    alone, and so is a subclass that has methods of its own.

    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    >>> pk.nnx.accelerate(model)
    1 changed, 1 left
    changed  layers.0  Linear
    left     layers.1  there is no kernel for BatchNorm

    Returns:
      A printable report. Its `.changed` and `.left` map layers' paths to what was done, or why not.
    """
    report = Report()
    for layer in survey(model):
        module, note = layer.module, type(layer.module).__name__
        if layer.objection or isinstance(module, layer.ours):
            report.left[layer.path] = layer.objection or "it is on the kernels already"
            continue
        if layer.ours is MultiHeadAttention:
            if module.attention_fn is nnx.dot_product_attention:
                module.attention_fn = attention_fn
            elif module.attention_fn is not attention_fn:
                note += ", but it keeps its own attention_fn"
        if hasattr(module, "qwix_path") and not isinstance(module, nnx.RMSNorm | nnx.LayerNorm):
            note += ", but Flax's code runs wherever a Qwix rule applies"
        convert(module, layer.ours)
        report.changed[layer.path] = note
    return report
