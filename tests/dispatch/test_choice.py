"""`register`, `use` and `implementation=`: which kernel a call gets."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import compiled, native_calls

import portakern as pk

pytestmark = pytest.mark.usefixtures("restored_registry")
X = np.ones((2, 4), np.float32)
Q = np.ones((1, 3, 2, 4), np.float32)


def constant(value, name, **settings):
    """Registers an rms_norm kernel whose result shows that it ran. The portable form gives 1."""
    settings = {"platform": "cpu"} | settings
    pk.register("rms_norm", name=name, forward=lambda x, **_: x * 0 + value, **settings)


def ran(function=pk.rms_norm, **options):
    return round(float(function(X, **options)[0, 0]))


def test_late_registration_reaches_compiled_functions():
    jitted = jax.jit(pk.rms_norm)
    assert ran(jitted) == ran() == 1
    constant(2, "late")
    assert ran(jitted) == ran() == 2


def test_priority_decides_and_then_the_later_registration():
    constant(2, "high", priority=5)
    constant(3, "low", priority=np.int32(1))
    assert ran() == 2
    constant(4, "later", priority=5)
    assert ran() == 4
    rejected = pk.explain(pk.rms_norm, X)[0].rejected
    assert rejected == dict.fromkeys(("high", "low", "native"), "later has priority")


def test_a_kernel_below_zero_runs_only_by_name():
    constant(2, "shy", priority=-1)
    assert (ran(), ran(implementation="shy")) == (1, 2)
    with pk.use("shy"):
        assert ran() == 2


def test_a_kernel_runs_only_on_its_platform():
    constant(2, "both", platform="gpu")
    constant(3, "both", platform="METAL")
    assert ran() == 1
    for platform in ("cuda", "rocm", "gpu", "metal", "METAL"):
        assert pk.explain(pk.rms_norm, X, platform=platform)[0].kernel == "both"
    with pytest.raises(ValueError, match="already has a kernel named 'both' on gpu"):
        constant(2, "both", platform="cuda")


def test_an_option_that_a_kernel_does_not_name_declines():
    constant(2, "plain", options=["scale"])
    assert ran(scale=X[0]) == ran(epsilon=1e-6) == 2
    assert ran(epsilon=1e-3) == 1
    with pytest.raises(ValueError, match=r"'plain' cannot run this rms_norm on cpu: .* epsilon"):
        ran(epsilon=1e-3, implementation="plain")


def test_supports_sees_types_options_and_the_chip():
    calls = []
    options = {"options": ["input_format"], "supports": lambda call: calls.append(call) or "no"}
    pk.register(pk.matmul, platform="cpu", name="picky", forward=jnp.dot, **options)
    w = pk.quantize(np.ones((4, 3), np.float32), "int8")
    with jax.default_matmul_precision("highest"):
        (record,) = pk.explain(lambda x: pk.matmul(x, w, input_format="int8"), X)
    assert record.rejected["picky"] == "no"
    call = calls[0]
    assert (call.op, call.platform, call.precision) == ("matmul", "cpu", "highest")
    assert call.chip == jax.devices()[0].device_kind
    assert call.options == {"input_format": "int8", "transposed": False, "compute_format": None}
    assert call.arrays[0] == jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert (call.arrays[1].format, call.arrays[1].shape) == ("int8", (4, 3))
    assert isinstance(call.arrays[1].codes, jax.ShapeDtypeStruct)


@pytest.mark.parametrize("answer", [True, False, ""])
def test_supports_must_give_none_or_a_reason(answer):
    constant(2, "vague", supports=lambda call: answer)
    with pytest.raises(ValueError, match="'vague' must return None or a reason"):
        ran()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "conv"}, "Unknown op 'conv'. The ops are .*matmul"),
        ({"name": "xla"}, "name must be a string other than 'xla'"),
        ({"name": "native"}, "already has a kernel named 'native' on cpu"),
        ({"platform": None}, "platform must be a name"),
        ({"forward": None}, "forward must be a function"),
        ({"backward": 1}, "backward must be a function"),
        ({"options": "input_format"}, "options must be a sequence"),
        ({"options": None}, "options must be a sequence"),
        ({"options": ["bias"]}, r"options \(input_format, transposed, compute_format\)"),
        ({"priority": "high"}, "priority must be a number"),
        ({"priority": float("nan")}, "priority must be a number"),
    ],
)
def test_register_checks_its_arguments(change, message):
    arguments = {"op": "matmul", "platform": "cpu", "name": "new", "forward": jnp.dot}
    with pytest.raises(ValueError, match=message):
        pk.register(**arguments | change)


def test_unknown_names_list_the_known_ones():
    constant(2, "vendor")
    with pytest.raises(ValueError, match=r"Unknown kernel name 'fast'.*xla, native.*vendor"):
        pk.use("fast")
    with pytest.raises(ValueError, match=r"Unknown implementation 'fast'.*xla, native.*vendor"):
        ran(implementation="fast")


def test_implementation_is_strict_and_use_is_a_preference():
    constant(2, "vendor")
    with pytest.raises(ValueError, match="'cudnn' cannot run this rms_norm on cpu: no such kernel"):
        ran(implementation="cudnn")
    with pk.use("cudnn"):
        assert ran() == 2
    with pk.use("xla"):
        assert (ran(), ran(implementation="vendor")) == (1, 2)
    with pk.use("vendor"):
        assert (ran(epsilon=1e-3), ran(implementation="xla")) == (1, 1)


def test_strictness_holds_when_only_the_gradient_is_used():
    gradient = jax.jit(jax.grad(lambda x: pk.rms_norm(x, implementation="cudnn").sum()))
    with pytest.raises(ValueError, match="'cudnn' cannot run"):
        gradient(X)


def test_use_nests_and_keys_the_jit_cache():
    constant(2, "first")
    constant(3, "second")
    jitted = jax.jit(pk.rms_norm)
    assert ran(jitted) == 3
    with pk.use("xla"):
        assert ran(jitted) == 1
        with pk.use("first"):
            assert ran(jitted) == 2
            with pk.use(None):
                assert ran(jitted) == 3
        assert ran(jitted) == 1
    assert ran(jitted) == 3


def test_use_belongs_to_its_thread():
    constant(2, "vendor")
    results = []
    with pk.use("xla"):
        thread = threading.Thread(target=lambda: results.append(ran()))
        thread.start()
        thread.join()
        results.append(ran())
    assert results == [2, 1]


@pytest.mark.parametrize(("name", "count"), [("xla", 0), ("native", 2)])
def test_use_reaches_a_backward_pass_that_runs_after_the_block(name, count):
    def loss(q):
        with pk.use(name):
            return jax.checkpoint(lambda q: pk.dot_product_attention(q, q, q))(q).sum()

    with pk.use("native" if name == "xla" else "xla"):
        text = jax.jit(jax.grad(loss)).lower(Q).as_text()
    assert len(set(native_calls(text))) == count


def test_an_op_inside_a_kernel_follows_the_outer_call():
    def forward(x):
        return pk.layer_norm(x)

    pk.register("rms_norm", platform="cpu", name="vendor", forward=forward)
    for name, value in (("vendor", 2), ("other", 3)):
        pk.register("layer_norm", platform="cpu", name=name, forward=lambda x, v=value: x * v)

    def preferring(x):
        with pk.use("vendor"):
            return pk.rms_norm(x)

    assert (ran(), ran(jax.jit(preferring))) == (3, 2)


def test_products_follow_the_precision_at_the_call():
    def product(x, precision, implementation=None):
        with jax.default_matmul_precision(precision):
            return pk.matmul(x, x.T, implementation=implementation)

    assert native_calls(compiled(lambda x: product(x, "highest"), X).as_text())
    assert "HIGHEST" in jax.jit(lambda x: product(x, "highest", "xla")).lower(X).as_text()
    (record,) = pk.explain(lambda x: product(x, "BF16_BF16_F32"), X)
    assert record.kernel == "xla"
    assert "BF16_BF16_F32" in record.rejected["native"]


def test_float64_goes_through_the_portable_form():
    x = np.full((1, 2), 1 + 2.0**-40)
    with jax.enable_x64():
        assert pk.matmul(x, np.ones((2, 1))).item() == 2 + 2.0**-39
        assert "float64" in pk.explain(pk.matmul, x, x.T)[0].rejected["native"]


def test_equal_calls_are_lowered_once():
    traces = []
    pk.register("rms_norm", platform="cpu", name="v", forward=lambda x: traces.append(x) or x + 1)

    def layers(x):
        for _ in range(30):
            x = pk.rms_norm(x)
        return x

    assert ran(jax.jit(layers)) == 31
    assert len(traces) == 1
