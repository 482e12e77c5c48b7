"""Where the `cuda` kernels are chosen, and how NVRTC compiles them."""

import dataclasses
import functools
import re
import sys
from unittest import mock

import pytest
from cuda import calls, decoders, variants
from cuda.chips import A100, CARDS, HAS_MMA, T4, lowered_for

import portakern as pk
from portakern._backends.cuda import chips
from portakern._backends.cuda.nvrtc import compiler, files
from portakern._backends.cuda.nvrtc.program import program
from portakern.extend import FORMATS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="JAX has CUDA only on Linux")
ROW = calls.matmul(1, (256, 64), "int4")
SMALL = program("merge", is_float16=True, value_size=8, splits=2, all_heads=1)


def record_of(call, chip):
    (record,) = pk.explain(*call.build(None), platform="cuda", chip=chip)
    return record


@pytest.mark.parametrize(
    "call",
    [
        *(pytest.param(calls.matmul(1, (4096, 4096), name), id=name) for name in FORMATS),
        *(pytest.param(variants.CALLS[name], id=name) for name in ("silu", "experts_up", "decode")),
    ],
)
def test_is_chosen_on_every_card(call):
    function, types = variants.in_dtype(call, "float16").build(None)
    assert pk.explain(function, types, platform="cuda", chip=T4)[0].kernel == "cuda"
    function, types = call.build(None)
    for card in [*CARDS.values(), "NVIDIA GeForce RTX 4090"][1:]:
        assert pk.explain(function, types, platform="cuda", chip=card)[0].kernel == "cuda", card


@pytest.mark.parametrize("mixing", [{"rotation": 32}, {}])
def test_takes_rotated_and_reordered_weights(mixing):
    def multiply(x, w, order):
        w = pk.quantize(w, "int4", **mixing)
        return pk.matmul(x, w if mixing else dataclasses.replace(w, row_order=order))

    types = calls.of(1, 256), calls.of(256, 64), calls.ints(256)
    (record,) = pk.explain(multiply, *types, platform="cuda", chip=A100)
    assert record.kernel == "cuda"


@pytest.mark.parametrize(
    ("call", "chip", "why"),
    [
        (ROW, T4, "use float16 on Tesla T4 (sm_75)"),
        (ROW, "Tesla V100-SXM2-16GB", "it needs a Turing or later GPU"),
        (ROW, None, "name one with pk.assume_chips"),
        (calls.matmul(33, (256, 64), "int4"), A100, "at most 32 rows"),
        (calls.matmul(1, (256, 64), "int4", 12), A100, "a multiple of 8 rows, not 12"),
        (calls.attention((1, 9, 64, 1, 1, 64), ()), A100, "at most 8 queries"),
        (calls.attention((1, 1, 64, 1, 1, 264), ()), A100, "a multiple of 8 up to 256"),
    ],
)
def test_declines(call, chip, why):
    assert why in record_of(call, chip).rejected["cuda"]


def test_without_nvrtc_it_says_what_to_install():
    with (
        mock.patch.dict(sys.modules, {"cuda.bindings": None}),
        mock.patch.object(compiler, "objection", compiler.objection.__wrapped__),
    ):
        record = record_of(ROW, A100)
    assert record.kernel == ("mosaic_gpu" if HAS_MMA else "xla")
    assert "pip install cuda-bindings nvidia-cuda-nvrtc" in record.rejected["cuda"]


def test_an_unknown_name_gets_ptx_and_a_known_one_machine_code():
    assert ".target sm_80" in lowered_for("NVIDIA Graphics Device", *ROW.build(None))
    assert r'binary = "\7FELF' in lowered_for(A100, *ROW.build(None))


def test_a_chip_that_is_newer_than_nvrtc_gets_ptx():
    assert compiler.target_for(chips.Chip("", 990, 1, 1), "bfloat16").startswith("compute_")


def test_a_compile_error_gives_the_compilers_words():
    with pytest.raises(RuntimeError, match=r'merge for sm_80(.|\n)*"kIsFloat16" is undefined'):
        compiler.build(program("merge"), "sm_80")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Asks for a binary as a new process would, and says whether that compiled it."""
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(tmp_path / "cache"))
    build = functools.cache(compiler.build)

    def builds(target="sm_80"):
        with mock.patch.object(compiler, "build", wraps=build) as spy:
            assert compiler.binary.__wrapped__(SMALL, target) == build(SMALL, target)[0]
        return spy.called

    return builds


def test_the_disk_keeps_a_binary_for_each_target_and_source(builds, monkeypatch):
    assert [builds(), builds(), builds("sm_75"), builds("sm_75")] == [True, False, True, False]
    edited = files.sources() | {"unused.cuh": ""}
    monkeypatch.setattr(files, "sources", lambda: edited)
    assert builds()


@pytest.mark.parametrize("kept", [slice(0), slice(100), slice(1, None)])
def test_a_damaged_file_is_replaced(builds, tmp_path, kept):
    builds()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[kept])
    assert [builds(), builds()] == [True, False]


def test_works_with_no_cache(builds, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert [builds(), builds()] == [True, True]
    monkeypatch.setenv(compiler.CACHE_VARIABLE, "off")
    assert [builds(), builds()] == [True, True]


@functools.cache
def report_of(program, target):
    return compiler.build(program, target)[1]


def assert_no_spills(asked, capability):
    assert asked
    for each, target in asked:
        assert target == f"sm_{capability}"
        report = report_of(each, target)
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report) == ["0", "0"], report
        assert "warning" not in report


@pytest.mark.compiles
@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("name", variants.CALLS)
def test_compiles_with_no_spills(name, capability):
    """The two dtypes and the three settings take turns among the chips."""
    turn = list(variants.CALLS).index(name) + list(CARDS).index(capability)
    dtype = "float16" if capability < chips.AMPERE or turn % 2 else "bfloat16"
    call = variants.in_dtype(variants.CALLS[name], dtype)
    assert_no_spills(variants.programs(call, CARDS[capability], turn % 3), capability)


@pytest.mark.compiles
@pytest.mark.parametrize("capability", [75, 90, 120])
@pytest.mark.parametrize("name", variants.AWKWARD)
def test_compiles_at_awkward_shapes(name, capability):
    call = variants.in_dtype(variants.AWKWARD[name], "float16")
    reports = [report_of(*pair) for pair in variants.programs(call, CARDS[capability], 0)]
    assert reports
    assert all(f"for 'sm_{capability}'" in report for report in reports)


@pytest.mark.compiles
@pytest.mark.parametrize("capability", CARDS)
def test_a_decoders_step_compiles_with_no_spills(capability):
    dtype = "float16" if capability < chips.AMPERE else "bfloat16"
    with variants.collecting() as asked:
        lowered_for(CARDS[capability], *decoders.step(1, dtype=dtype))
    assert_no_spills(asked, capability)


def test_a_decoders_layer_is_seven_calls():
    with variants.collecting() as asked:
        lowered_for(A100, *decoders.step(1))
    layer = ["product", "rope_write", "decode", "merge", "product", "product", "product"]
    assert [each.name for each, _ in asked] == [*layer, "product"]
