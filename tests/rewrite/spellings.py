"""Random ways to write each pattern, and flaws that make one something else."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from layers.support import normal
from rewrite.support import integers

# Several are equal, so that only following the axes can tell them apart.
SIZES = {"b": 2, "k": 2, "g": 2, "t": 4, "s": 4, "h": 4, "v": 3, "d": 6, "f": 6, "n": 6}


class Writer(random.Random):
    """Makes its choices again at each trace, so that a function is the same every time."""

    def shuffled(self, letters):
        return "".join(self.sample(letters, len(letters)))

    def maybe(self, chance=0.5):
        return self.random() < chance

    def einsum(self, result, *named):
        (first, a), (second, b) = self.sample(named, 2)
        return jnp.einsum(f"{first},{second}->{result}", a, b)

    def moved(self, letters, x):
        """The same numbers, after a transpose and perhaps a trip through another shape."""
        order = self.shuffled(letters)
        x = placed(x, letters, order)
        return order, x.reshape(-1).reshape(x.shape) if self.maybe(0.2) else x


def placed(x, letters, target):
    x = x.transpose([letters.index(a) for a in target if a in letters])
    return jnp.expand_dims(x, [i for i, a in enumerate(target) if a not in letters])


def array(letters, seed=0, **sizes):
    return normal(*((SIZES | sizes)[a] for a in letters), seed=seed)


def _softmax(write, x, axis, flaw):
    shifted = x - x.max(axis, keepdims=True)
    powers = jnp.exp(shifted)
    total = powers.sum(axis, keepdims=True)
    if flaw == "stopped sum":
        return powers / jax.lax.stop_gradient(total)
    if flaw == "padded sum":
        return powers / (total + 1)
    if flaw == "other axis":
        return jax.nn.softmax(x, axis)
    return write.choice(
        [
            lambda: jax.nn.softmax(x, axis),
            lambda: jax.nn.softmax(x, axis),
            lambda: powers / total,
            lambda: (1 / total) * powers,
            lambda: jnp.exp(jax.nn.log_softmax(x, axis)),
        ]
    )()


ATTENTION_FLAWS = {
    "other axis": "not over the axis",
    "returned": "also returned",
    "used twice": "also used by",
    "gated": "may need a gradient",
    "stopped weights": "stop_gradient",
    "stopped sum": "denominator",
    "padded sum": "denominator",
    "barrier": "optimization_barrier",
}


def attention(seed, flaw=None):
    orders = [Writer(seed + i / 4).shuffled(x) for i, x in enumerate(("bkgth", "bksh", "bksv"))]
    seen = array("bts") > 0
    seen[:1, 1] = False

    def function(q, k, v, bias, seen):
        write = Writer(seed)

        def repeated(letters, x):
            if write.maybe():
                return letters, x
            place = letters.index("k")
            shape = (*x.shape[: place + 1], 2, *x.shape[place + 1 :])
            return letters.replace("k", "kg"), jnp.repeat(x, 2, place).reshape(shape)

        at = write.shuffled("bkgts")
        x = write.einsum(at, (orders[0], q), repeated(orders[1], k))
        if write.maybe(0.3):
            x = 3 * jnp.tanh(x / write.choice([3, -2]))
        # Powers of two, which are scaled exactly whether or not XLA fuses the product.
        fill = write.choice([-(2.0**30), -(2.0**100)])
        ahead = jnp.arange(4) - jnp.arange(4)[:, None]

        def hide(x, mask):
            return jnp.where(mask, x, fill) if write.maybe() else jnp.where(mask == 0, fill, x)

        changes = [
            lambda x: x * 0.7,
            lambda x: x / jnp.sqrt(4.0),
            lambda x: placed(bias, "kgts", at) + x,
            lambda x: hide(x, placed(seen, "bts", at)),
            lambda x: hide(
                x, placed(jnp.tril(jnp.ones((4, 4)), write.choice([0, 1, -1])), "ts", at)
            ),
            lambda x: hide(x, placed((ahead > -2) & (ahead <= 1), "ts", at)),
            lambda x: x + placed(jnp.where(ahead <= 0, 0.0, -(2.0**30)).astype(x.dtype), "ts", at),
            lambda x: jnp.where(placed(seen, "bts", at), x, -3.0),
            lambda x: jnp.minimum(x, 1.0),
            jax.lax.stop_gradient,
        ]
        for change in write.sample(changes, write.randrange(4)):
            at, x = write.moved(at, change(x))
        x = jax.lax.optimization_barrier(x) if flaw == "barrier" else x
        at, p = write.moved(
            at, _softmax(write, x, at.index("t" if flaw == "other axis" else "s"), flaw)
        )
        p = p * placed(bias, "kgts", at) if flaw == "gated" else p
        if write.maybe(0.3):
            p = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, p.shape), p / 0.8, 0)
        p = jax.lax.stop_gradient(p) if flaw == "stopped weights" else p
        out = write.einsum(write.shuffled("bkgtv"), (at, p), repeated(orders[2], v))
        return {"returned": (out, p), "used twice": out + (p * p).sum()}.get(flaw, out)

    return function, (*map(array, orders, range(3)), array("kgts"), seen)


NORM_FLAWS = {
    "unbiased": "by their number",
    "late epsilon": "after the square root",
    "returned": "also returned",
    "first axis": "last axis",
    "stopped": "",
    "other input": "",
}


def norm(seed, flaw=None):
    """The function, its arguments, and the op that it is."""
    is_centred = Writer(seed).maybe()

    def function(x, scale, bias):
        write = Writer(seed + 0.5)
        axis, kept = 0 if flaw == "first axis" else -1, write.maybe()
        square = write.choice([jnp.square, lambda x: x * x, lambda x: x**2, lambda x: x**2.0])

        def mean(x, count=6):
            total = x.sum(axis, keepdims=kept)
            total = total / count if write.maybe() else (1 / count) * total
            return total if kept else jnp.expand_dims(total, axis)

        y = x - mean(x) if is_centred else x
        variances = [lambda: mean(square(y))]
        if is_centred:
            variances += [
                lambda: x.var(axis, keepdims=True),
                lambda: jnp.maximum(0, mean(square(x)) - square(mean(x))),
            ]
        variance = {
            "unbiased": lambda: mean(square(y), 5),
            "stopped": lambda: jax.lax.stop_gradient(mean(square(y))),
            "other input": lambda: mean(square(y + 1)),
        }.get(flaw, write.choice(variances))()
        gain = write.choice([scale, 1 + scale, 1.0])
        forms = [
            lambda: y * jax.lax.rsqrt(variance + 0.1) * gain,
            lambda: gain * (y / jnp.sqrt(0.1 + variance)),
            lambda: y * (gain * jax.lax.rsqrt(variance + 0.1)),
            lambda: gain * y * (1 / jnp.sqrt(variance + 0.1)),
            lambda: gain * y / (variance + 0.1) ** 0.5,
            lambda: (variance + 0.1) ** -0.5 * y,
        ]
        out = y / (jnp.sqrt(variance) + 0.1) if flaw == "late epsilon" else write.choice(forms)()
        out = out + bias if write.maybe() else out
        return (out, variance) if flaw == "returned" else out

    arguments = (array("dnf") + 1, array("f", 1), array("f", 2))
    return function, arguments, "layer_norm" if is_centred else "rms_norm"


MLP_FLAWS = {
    "other activation": "its activation is none",
    "bare maximum": "`max`",
    "bias": "`add`",
    "clamped": "`min`",
    "returned": "also returned",
    "stopped": "stop_gradient",
    "other input": "",
}
_ACTIVATIONS = [
    jax.nn.silu,
    jax.nn.relu,
    jax.nn.gelu,
    functools.partial(jax.nn.gelu, approximate=False),
    lambda x: x / (1 + jnp.exp(-x)),
    lambda x: 0.5 * x * (1 + jax.lax.erf(x / np.sqrt(2))),
    lambda x: x / 2 * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
]


def mlp(seed, flaw=None):
    write = Writer(seed)
    inner, outer, storage = write.shuffled("kdf"), write.shuffled("fn"), write.randrange(4)

    def function(x, both, down):
        write, at = Writer(seed + 0.5), Writer(seed).shuffled("btf")
        gate, up = both = jnp.moveaxis(both, inner.index("k"), 0)
        stored = inner.replace("k", "")
        if storage == 0:
            g, u = write.einsum("k" + at, ("btd", x), ("k" + stored, both))
        elif storage == 1:
            fused = placed(both, "k" + stored, "dkf").reshape(6, 12)
            (g, u), at = jnp.split(x @ fused, 2, -1), "btf"
        else:
            g, u = (write.einsum(at, ("btd", x), (stored, w)) for w in (gate, up))
        if flaw == "other input":
            u = write.einsum(at, ("btd", x[::-1]), (stored, up))
        activation = {
            "other activation": lambda x: x * jax.nn.sigmoid(1.702 * x),
            "bare maximum": lambda x: jnp.maximum(x, 0),
            "bias": lambda x: jax.nn.silu(x + placed(down[0], "f", at)),
            "clamped": lambda x: jax.nn.silu(jnp.minimum(x, 1e3)),
            "stopped": lambda x: x * jax.lax.stop_gradient(jax.nn.sigmoid(x)),
        }.get(flaw, write.choice(_ACTIVATIONS))
        hidden = activation(g) * u if write.maybe() else g * activation(u)
        out = write.einsum(write.shuffled("btn"), write.moved(at, hidden), (outer, down))
        return (out, hidden) if flaw == "returned" else out

    return function, (array("btd"), array(inner, 1) / 2, array(outer, 2))


LOSS_FLAWS = {
    "top two": "top_k",
    "largest": "also used by",
    "returned": "also returned",
    "stopped": "stop_gradient",
    "masked": "select_n",
    "other axis": "",
}


def loss(seed, flaw=None):
    stored = Writer(seed).shuffled("dn")

    def function(x, w, bias, labels, weights):
        write = Writer(seed + 0.5)
        z = write.einsum("btn", ("btd", x), (stored, w))
        z = z + bias if write.maybe(0.3) else z
        z = z / 1.5 if write.maybe(0.3) else z
        z = 2 * jnp.tanh(z / 2) if write.maybe(0.3) else z
        if write.maybe(0.4):
            z, labels, weights = z[:, :-1], labels[:, 1:], weights[:, 1:]
        if write.maybe(0.3):
            z, labels, weights = z.reshape(-1, 6), labels.ravel(), weights.ravel()
        z = jax.lax.stop_gradient(z) if flaw == "stopped" else z
        z = jnp.where(bias > 0, z, -9.0) if flaw == "masked" else z
        one_hot = jax.nn.one_hot(labels, 6)
        pick = write.choice(
            [
                lambda x: jnp.take_along_axis(x, labels[..., None], -1)[..., 0],
                lambda x: x[(*jnp.indices(labels.shape, sparse=True), labels)],
                lambda x: jnp.vectorize(lambda row, i: row[i], signature="(n),()->()")(x, labels),
                lambda x: (x * one_hot).sum(-1),
                lambda x: jnp.einsum("...n,...n", 0.9 * one_hot + 0.1 / 6, x),
                lambda x: jnp.where(labels[..., None] == jnp.arange(6), x, 0).sum(-1),
            ]
        )
        axis = 0 if flaw == "other axis" else -1
        log_sum = jax.nn.logsumexp(z, axis, keepdims=True)
        forms = [lambda: -pick(jax.nn.log_softmax(z, axis)), lambda: pick(log_sum - z)]
        if axis:
            forms += [
                lambda: log_sum[..., 0] - pick(z),
                lambda: -pick(z - log_sum) + 0.1 * log_sum[..., 0] ** 2,
                lambda: -0.8 * pick(p := jax.nn.log_softmax(z)) - 0.2 * p.mean(-1),
            ]
        out = write.choice([jnp.mean, jnp.sum, jnp.asarray, weights.__mul__])(write.choice(forms)())
        if flaw:
            beside = {"top two": jax.lax.top_k(z, 2)[1], "largest": z.max(-1), "returned": z}
            return out, beside.get(flaw)
        return out + 0.1 * (z.argmax(-1) == labels).mean() if write.maybe(0.3) else out

    labels = integers(6, 2, 4)
    return function, (array("btd"), array(stored, 1), array("n", 2), labels, array("bt", 3))
