"""Models of tokens, as Flax's users write them: no portakern, and no thought for its patterns."""

import flax.linen as nn
import jax
import jax.numpy as jnp

HEAD_SIZE, DROPOUT, EXPERTS, CHOSEN = 64, 0.1, 8, 2
_normal = nn.initializers.normal(0.02)


def heads_of(width: int) -> int:
    return max(width // HEAD_SIZE, 2)


class MLP(nn.Module):
    approximate: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(x), self.approximate)
        return nn.Dense(x.shape[-1])(hidden)


class GPT(nn.Module):
    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        embed = nn.Embed(self.classes, self.width)
        dropout = nn.Dropout(DROPOUT, deterministic=not train)
        positions = self.param("positions", _normal, (tokens.shape[1], self.width))
        x, mask = dropout(embed(tokens) + positions), nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(
                heads_of(self.width), dropout_rate=DROPOUT, broadcast_dropout=False
            )
            x += dropout(attention(nn.LayerNorm()(x), mask=mask, deterministic=not train))
            x += dropout(MLP()(nn.LayerNorm()(x)))
        return embed.attend(nn.LayerNorm()(x))


class BERT(nn.Module):
    """Classifies texts that are padded with token 0."""

    width: int
    layers: int
    classes: int
    vocabulary: int = 8192

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        dropout = nn.Dropout(DROPOUT, deterministic=not train)
        positions = self.param("positions", _normal, (tokens.shape[1], self.width))
        x = dropout(nn.LayerNorm()(nn.Embed(self.vocabulary, self.width)(tokens) + positions))
        mask = nn.make_attention_mask(tokens > 0, tokens > 0)
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(heads_of(self.width), dropout_rate=DROPOUT)
            x = nn.LayerNorm()(x + dropout(attention(x, mask=mask, deterministic=not train)))
            x = nn.LayerNorm()(x + dropout(MLP(approximate=False)(x)))
        pooled = dropout(nn.tanh(nn.Dense(self.width)(x[:, 0])))
        return nn.Dense(self.classes)(pooled)


class Experts(nn.Module):
    """Drops no token: they are sorted by expert, for grouped products."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, rows = x.shape[-1], x.reshape(-1, x.shape[-1])
        gate = self.param("gate", _normal, (EXPERTS, width, 2 * width))
        up = self.param("up", _normal, (EXPERTS, width, 2 * width))
        down = self.param("down", _normal, (EXPERTS, 2 * width, width))
        logits, chosen = jax.lax.top_k(nn.Dense(EXPERTS, use_bias=False)(rows), CHOSEN)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=EXPERTS)
        inputs = rows[order // CHOSEN]
        hidden = nn.silu(jax.lax.ragged_dot(inputs, gate, sizes))
        hidden *= jax.lax.ragged_dot(inputs, up, sizes)
        outputs = jax.lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
        mixed = jnp.einsum("tk,tkd->td", nn.softmax(logits), outputs.reshape(-1, CHOSEN, width))
        return mixed.reshape(x.shape)


class MixtureOfExperts(nn.Module):
    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        x, mask = nn.Embed(self.classes, self.width)(tokens), nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(heads_of(self.width), use_bias=False)
            x += attention(nn.RMSNorm()(x), mask=mask)
            x += Experts()(nn.RMSNorm()(x))
        return nn.Dense(self.classes, use_bias=False)(nn.RMSNorm()(x))


def _causal_conv(x: jax.Array) -> jax.Array:
    return nn.Conv(x.shape[-1], (4,), padding="CAUSAL", feature_group_count=x.shape[-1])(x)


class MambaBlock(nn.Module):
    states: int = 16

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, inner, rank = x.shape[-1], 2 * x.shape[-1], -(-x.shape[-1] // 16)
        x, gate = jnp.split(nn.Dense(2 * inner, use_bias=False)(x), 2, -1)
        x = nn.silu(_causal_conv(x))
        projected = nn.Dense(rank + 2 * self.states, use_bias=False)(x)
        step, b, c = jnp.split(projected, [rank, rank + self.states], -1)
        step = nn.softplus(nn.Dense(inner)(step))
        a = -jnp.exp(self.param("log_a", _normal, (inner, self.states)))
        decay = jnp.exp(jnp.einsum("btd,dn->btdn", step, a))
        inputs = jnp.einsum("btd,btn,btd->btdn", step, b, x)
        _, states = jax.lax.associative_scan(
            lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (decay, inputs), axis=1
        )
        y = jnp.einsum("btdn,btn->btd", states, c) + x * self.param("skip", _normal, (inner,))
        return nn.Dense(width, use_bias=False)(y * nn.silu(gate))


class Mamba(nn.Module):
    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        embed = nn.Embed(self.classes, self.width)
        x = embed(tokens)
        for _ in range(self.layers):
            x += MambaBlock()(nn.RMSNorm()(x))
        return embed.attend(nn.RMSNorm()(x))


class RecurrentBlock(nn.Module):
    """Griffin's: a short convolution and an RG-LRU, gated."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        gate = nn.gelu(nn.Dense(width)(x))
        x = _causal_conv(nn.Dense(width)(x))
        rate = nn.softplus(self.param("rate", _normal, (width,)))
        decay = jnp.exp(-8 * rate * nn.sigmoid(nn.Dense(width)(x)))
        x = x * nn.sigmoid(nn.Dense(width)(x)) * jnp.sqrt(1 - decay**2)

        def step(state: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            state = token[0] * state + token[1]
            return state, state

        tokens = decay.swapaxes(0, 1), x.swapaxes(0, 1)
        _, states = jax.lax.scan(step, jnp.zeros_like(x[:, 0]), tokens)
        return nn.Dense(width)(states.swapaxes(0, 1) * gate)


class GatedMLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = (nn.Dense(3 * x.shape[-1], use_bias=False)(x) for _ in range(2))
        return nn.Dense(x.shape[-1], use_bias=False)(nn.gelu(gate) * up)


class Hawk(nn.Module):
    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        embed = nn.Embed(self.classes, self.width)
        x = embed(tokens)
        for _ in range(self.layers):
            x += RecurrentBlock()(nn.RMSNorm()(x))
            x += GatedMLP()(nn.RMSNorm()(x))
        return embed.attend(nn.RMSNorm()(x))
