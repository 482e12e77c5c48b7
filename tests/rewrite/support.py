"""Compares a function with its accelerated form."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from layers.support import assert_close, jit, normal

import portakern as pk
from portakern._rewrite.quantized.frame import graph_of

OPS = (
    "dot_product_attention",
    "gated_mlp",
    "layer_norm",
    "linear_cross_entropy",
    "matmul",
    "ragged_dot",
    "rms_norm",
)


def is_float(leaf):
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def with_gradients(function):
    """The results, and the gradient in each float argument under an uneven cotangent."""

    def run(*args):
        leaves, tree = jax.tree.flatten(args)

        def loss(floats):
            results = function(*tree.unflatten(floats.get(i, x) for i, x in enumerate(leaves)))
            outputs = filter(is_float, jax.tree.leaves(results))
            return sum((y * normal(*y.shape, seed=9)).sum() for y in outputs), results

        floats = {i: leaf for i, leaf in enumerate(leaves) if is_float(leaf)}
        return jax.grad(loss, has_aux=True)(floats)[::-1]

    return run


def changed(function, *args):
    """How many calls of each op the report lists."""
    return dict(collections.Counter(f.op for f in pk.accelerate(function).report(*args).changed))


def reasons(function, *args):
    return "\n".join(map(str, pk.accelerate(function).report(*args).left))


def calls(function, *args):
    """How many calls of each op the function really makes, unless it has to repair one."""
    made = collections.Counter(choice.op for choice in pk.explain(function, *args))
    return dict(made - collections.Counter(dot_product_attention=repairs(function, *args)))


def repairs(function, *args):
    """How many attentions have a second call, for when a hidden key has weight."""
    return str(jax.make_jaxpr(function)(*args)).count("name=attempt_or_repair")


def check(function, *args, ops, tolerance=2e-5, gradients=True):
    """The report and the program both have just `ops`, and results and gradients are the same."""
    fast = pk.accelerate(function)
    assert changed(function, *args) == ops, fast.report(*args)
    assert calls(fast, *args) == ops
    both = [with_gradients(f) if gradients else f for f in (fast, function)]
    assert_close(*jit(lambda *args: [f(*args) for f in both])(*args), tolerance)


def integers(limit, *shape):
    return np.random.default_rng(shape).integers(0, limit, shape, np.int32)


def arguments_of(function, *args):
    """The types, options and precision of the one op that the accelerated function calls."""
    graph = graph_of(jax.make_jaxpr(pk.accelerate(function))(*args))
    for node in graph.nodes:  # The attempt is in a call of its own, and the repair in a branch.
        if "attempt_or_repair" in str(node.params.get("call_jaxpr") and node.equation):
            graph = graph_of(node.params["call_jaxpr"])
    (call,) = (node for node in graph.nodes if "computation" in node.params)
    computation = call.params["computation"]
    given = computation.arguments([value.aval for value in call.inputs])
    return given | {"precision": computation.precision}
