"""`models.load(calibration=)` and `portakern quantize --calibration`."""

import functools

import jax
import numpy as np
import pytest
from layers.support import run
from models.checkpoints import FIXTURES, loaded, relative_error

import portakern as pk
from portakern._cli import main
from portakern._cli.calibration import read_tokens
from portakern._quant import gptq
from portakern.models._plan import Item

pytestmark = pytest.mark.usefixtures("unoptimised")

LLAMA = str(FIXTURES / "llama")
FORMAT = "fp4"  # It has no search for scales, and so compiles soonest.
# A few tokens in any order, so that the inputs have a structure even with random weights.
TOKENS, UNSEEN = np.random.default_rng(0).integers(97, 103, (2, 8, 64), np.int32)
TEXT = "Un café, s'il vous plaît. <|im_end|>\nA second line.\n"


@functools.cache
def calibrated(family):
    return pk.models.load(FIXTURES / family, device="cpu", quantize=FORMAT, calibration=TOKENS)


@pytest.mark.filterwarnings("ignore:Some matrices of")
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.thorough)])
def test_the_logits_change_less_than_with_rounding(family):
    ours, rounded = calibrated(family), loaded(family, quantize=FORMAT)
    assert jax.tree.structure(ours) == jax.tree.structure(rounded)
    wanted = np.asarray(run(loaded(family), UNSEEN), np.float64)
    errors = [relative_error(run(model, UNSEEN), wanted) for model in (ours, rounded)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.thorough
def test_a_matrix_is_read_only_when_its_turn_comes_and_lands_on_the_mesh(monkeypatch):
    folder, wanted = FIXTURES / "mistral", calibrated("mistral")  # Its matrices split evenly.
    events, read, quantize_for = [], Item.read, gptq.quantize_for

    def reading(item):
        events.extend(["read"] * (item.role.name == "MATRIX"))
        return read(item)

    monkeypatch.setattr(Item, "read", reading)
    monkeypatch.setattr(gptq, "quantize_for", lambda *a: events.append("done") or quantize_for(*a))
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("model",))):
        model = pk.models.load(folder, device=mesh, quantize=FORMAT, calibration=TOKENS)
    assert events == ["read", "done"] * 14
    rounded = pk.models.load(folder, device=mesh, quantize=FORMAT)
    ours, usual = ([x.sharding for x in jax.tree.leaves(m)] for m in (model, rounded))
    assert ours == usual
    assert not all(x.is_fully_replicated for x in jax.tree.leaves(model) if x.dtype == np.uint32)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(model), jax.tree.leaves(wanted))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": None}, 'pass one, as quantize="int4"'),
        ({"calibration": [1, 2]}, r"integer tokens \[batch, length\]"),
        ({"calibration": [[1, 2], [3]]}, "rows differ in length"),
        ({"calibration": np.zeros((0, 4), int)}, "at least one"),
        ({"calibration": "Some words."}, "got text"),
        ({"calibration": [[1, 1 << 32]]}, "must be from 0 to"),
    ],
)
def test_bad_calibration(options, message):
    with pytest.raises(ValueError, match=message):
        pk.models.load(LLAMA, device="cpu", **{"quantize": "int4", "calibration": TOKENS} | options)


@pytest.mark.thorough
def test_the_command_saves_what_load_makes_of_its_text(tmp_path, capsys):
    (text := tmp_path / "text").write_text(TEXT * 99, "utf-8")
    flags = ["--calibration", str(text), "--calibration-tokens=600", f"--format={FORMAT}"]
    assert main(["quantize", LLAMA, str(tmp_path / "q"), *flags]) == 0
    assert "Calibrating on 512 tokens: 14 of 14" in capsys.readouterr().err
    tokens = read_tokens(text, LLAMA, 600)
    wanted = pk.models.load(LLAMA, device="cpu", quantize=FORMAT, calibration=tokens)
    saved = pk.models.load(tmp_path / "q", device="cpu")
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(saved), jax.tree.leaves(wanted))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_short_text_is_one_row_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    wanted = pk.models.load_tokenizer(LLAMA).encode(TEXT, parse_special=False)
    assert read_tokens(tmp_path / "text", LLAMA, 16384).tolist() == [wanted]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Add ¼ or ¾ of a cup to 2 m³ of water, and stir the mixture well.", "cp1252"),
        ("The sign on the door of the shop began with ¿ and went on in English.", "cp1252"),
        ("Zażółć gęślą jaźń, to jest polski tekst który ma być dłuższy.", "cp1250"),
        ("Az időjárás ma gyönyörű, és a gyerekek a kertben játszanak.", "cp1250"),
    ],
)
def test_code_pages_that_are_alike_are_told_apart(text, encoding, tmp_path):
    (tmp_path / "text").write_text(text, encoding)
    wanted = pk.models.load_tokenizer(LLAMA).encode(text, parse_special=False)
    assert read_tokens(tmp_path / "text", LLAMA, 16384).tolist() == [wanted]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_the_start_of_a_long_text_is_not_cut_inside_a_character(encoding, shift, tmp_path):
    (tmp_path / "text").write_text(text := "a" * shift + "天気🎉" * 999, encoding)
    wanted = pk.models.load_tokenizer(LLAMA).encode(text, parse_special=False)[:16]
    assert read_tokens(tmp_path / "text", LLAMA, 16).tolist() == [wanted]


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (None, [], "No such file"),
        (b" \n", [], "holds no text"),
        (bytes(range(32)) * 9, [], "is not text"),
        (b"Words.", ["--calibration-tokens=0"], "at least 1"),
    ],
)
def test_the_command_refuses_in_one_line(data, flags, message, tmp_path, capsys):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    assert main(["quantize", LLAMA, str(tmp_path / "q"), f"--calibration={tmp_path}/text", *flags])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "q").exists()
