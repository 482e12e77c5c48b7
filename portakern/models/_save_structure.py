"""What a saved model records of a model's layers, and the check that they hold nothing more."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._quant import QuantizedArray
from portakern._quant.inputs import check_input_format
from portakern.models._model import Model, build, check_model
from portakern.nnx._lora import is_adapted

# The first is saved. The next two are for `load` to say, and the others do not change the logits.
_FREE = (
    "input_format",
    "compute_format",
    "_compute_format",
    "param_dtype",
    "_tokenizer",
    "_source",
)


def check_structure(model: Any, action: str = "saved", *, with_adapters: bool = False) -> None:
    """Compares a model with the one that its settings would build."""
    check_model(model)
    given, built = _nodes(model), _nodes(build(model._origin, model._config, model.dtype))
    adapted = {path for path, node in given.items() if with_adapters and is_adapted(node)}
    for path in sorted(given.keys() | built.keys()):
        if path in adapted or (path not in built and path.rpartition(".")[0] in adapted):
            continue
        if path not in built:
            change: str | None = f"is an added {type(given[path]).__name__}"
        elif path not in given:
            change = "was removed, or is shared with another layer"
        elif isinstance(built[path], nnx.Variable):
            change = _changed_weight(path, given[path], built[path].get_value().shape)
        else:
            change = _changed_layer(given[path], built[path])
        if change:
            raise ValueError(
                f"model cannot be {action}: {path or 'it'} {change}. Only weights and input "
                "formats are kept. Merge any adapters with pk.nnx.merge_lora, or save the state "
                "with Orbax."
            )


def _nodes(model: Model) -> dict[str, Any]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, nnx.Module | nnx.Variable)
    }


def _changed_layer(layer: Any, built: Any) -> str | None:
    if type(layer) is not type(built):
        return f"is a {type(layer).__module__}.{type(layer).__name__}, not as it was loaded"
    check_input_format(vars(layer).get("input_format"))
    for name, value in vars(built).items():
        is_setting = not isinstance(value, nnx.Module | nnx.Variable) and name not in _FREE
        if is_setting and not name.startswith("_pytree") and vars(layer).get(name) != value:
            return f"has {name}={vars(layer).get(name)!r:.60}, not {value!r:.60}"
    return None


def _changed_weight(path: str, variable: Any, shape: tuple[int, ...]) -> str | None:
    if not isinstance(variable, nnx.Variable):
        return f"is a {type(variable).__name__}, not a parameter"
    value = variable.get_value()
    if not isinstance(value, QuantizedArray | jax.Array | np.ndarray) or any(
        isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(value)
    ):
        return "has no values, as under jit"
    if isinstance(value, QuantizedArray):
        shape = shape[::-1] if path.endswith(".embedding") else shape
    elif not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize < 2:
        return f"is {value.dtype}, not floats of 16 bits or more"
    return None if value.shape == shape else f"has shape {value.shape}, not {shape}"
