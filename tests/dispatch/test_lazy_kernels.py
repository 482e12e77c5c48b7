"""A kernel that declares an option and ignores it fails `portakern check`."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from dispatch.commands import command, register, rms_norm

import portakern as pk
from portakern._backends.cpu import attention
from portakern._dispatch import registry
from portakern._dispatch.leaves import is_quantized
from portakern._trials import table
from portakern._trials.run import _error, _widened
from portakern.testing import _spread

pytestmark = pytest.mark.usefixtures("restored_registry")
OPTIONS = pk.dot_product_attention.options


def only_bfloat16(call):
    return None if call.arrays[0].dtype == jnp.bfloat16 else "only bfloat16"


def add_attention_without(option):
    """The native kernel, for a decoding step in bfloat16, with one option left at its default."""

    def forward(query, *arrays, **options):
        unset = {"scale": query.shape[-1] ** -0.5, "dropout_key": jnp.zeros((3, 2), jnp.uint32)}
        lazy = {option: (OPTIONS | unset)[option]} if option else {}
        return attention.KERNEL.forward(query, *arrays, **options | lazy)

    def supports(call):
        return only_bfloat16(call) or (None if call.arrays[0].shape[1] == 1 else "one query")

    kernel = dataclasses.replace(attention.KERNEL, name="lazy", forward=forward, supports=supports)
    # Not through `register`, which would clear the compiled programs that these tests share.
    registry._registered.append(("cpu", kernel))


@pytest.mark.thorough
@pytest.mark.parametrize("option", [None, *OPTIONS])
def test_each_option_of_attention_is_shown_in_bfloat16(option):
    add_attention_without(option)
    tally = _spread.Tally("dot_product_attention", "lazy", "bfloat16")
    _spread.check_options(tally, jax.devices()[0])
    assert (bool(tally.failures), tally.unreached) == (option is not None, []), tally.failures


@pytest.mark.thorough
def test_every_option_of_the_loss_is_reached():
    tally = _spread.Tally("linear_cross_entropy", "native", "bfloat16")
    _spread.check_options(tally, jax.devices()[0])
    assert (tally.failures, tally.unreached) == ([], [])


@pytest.mark.thorough
def test_the_command_fails_a_lazy_attention_kernel():
    add_attention_without("logits_soft_cap")
    status, text = command("check", "--op=dot_product_attention", "--kernel=lazy")
    assert status == 1
    assert re.search(r"lazy +bfloat16 .* FAILED", text)


def test_the_command_fails_a_lazy_kernel_of_one_dtype():
    register(
        "lazy",
        lambda x, scale, epsilon: rms_norm(x, scale=scale, epsilon=1e-6),
        supports=only_bfloat16,
    )
    status, text = command("check", "--op=rms_norm", "--kernel=lazy")
    assert status == 1
    assert "lazy: rms_norm_small_every_option_bfloat16" in text


def test_an_option_that_no_case_reached_is_reported():
    def supports(call):
        return only_bfloat16(call) or (None if call.options["epsilon"] < 0.1 else "too large")

    register("picky", supports=supports)
    status, text = command("check", "--op=rms_norm", "--kernel=picky")
    assert status == 0
    assert re.findall("picky: no case.*", text) == [
        "picky: no case of rms_norm in bfloat16 reached epsilon"
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in registry.ops() if name in pk.__all__])
def test_every_option_has_a_small_case_whose_result_depends_on_it(name):
    """In bfloat16, whose tolerance hides the most."""
    op = registry.ops()[name]
    cases = table.small_cases(op, "bfloat16")
    shown = {table.option_of(entry) for case in cases for entry in case.shows}
    assert shown == set(op.options)
    # Of those that show the same, a kernel meets the first that it takes.
    for case in {case.shows: case for case in reversed(cases) if case.oracle}.values():
        made = jax.tree.map(_widened, case.draw().made, is_leaf=is_quantized)
        right = jax.tree.leaves(case.oracle(**made)[0])[0]
        # The others decide the results' shapes, or cannot be left out.
        options = set(map(table.option_of, case.shows)) & made.keys()
        for option in options - {"return_residual", "reduction", "dropout_key", "block_size"}:
            unset = {key: value for key, value in made.items() if key != option}
            if option in ("input_format", "transposed", "activation"):
                unset[option] = op.options[option]
            wrong = jax.tree.leaves(case.oracle(**unset)[0])[0]
            wrong = getattr(wrong, "value", wrong).astype(case.dtype)
            error = _error(wrong, right, jnp.dtype(case.dtype))
            assert error > case.tolerance, (case, option)
