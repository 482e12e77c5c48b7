"""Cases for `write_cache` and `paged_attention`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._ops.attention import variants
from portakern._ops.paged import oracle
from portakern._ops.paged.attention import paged_attention
from portakern._ops.paged.cache import CODES, LARGEST_CODE, LEVELS, PagedCache
from portakern._ops.paged.write import write_cache
from portakern._trials.case import Case, Draw, Maker, edited, normal

_SPARE_PAGES = 2


@dataclasses.dataclass(frozen=True)
class Batch:
    """Sequences in shuffled pages. Whatever no query may see holds NaN.

    Attributes:
      new: the query lengths.
      padding: the rows after the last sequence's.
      stored: a format or a dtype. None is the case's dtype.
      entries: the page table's width, if that is not what the longest sequence needs.
      freed: how many of each sequence's first tokens are gone, as they are behind a window.
    """

    lengths: Sequence[int]
    new: Sequence[int] | None = None
    padding: int = 0
    stored: str | None = None
    heads: tuple[int, int] = (4, 2)
    sizes: tuple[int, int] = (16, 16)
    page_size: int = 16
    entries: int | None = None
    freed: int = 0

    @property
    def tokens(self) -> int:
        return len(self.lengths) if self.new is None else sum(max(n, 0) for n in self.new)

    @property
    def width(self) -> int:
        needed = -(-max(self.lengths, default=1) // self.page_size)
        return needed if self.entries is None else self.entries

    def arguments(self) -> dict[str, Any]:
        arrays = {"lengths": self.lengths, "query_lengths": self.new}
        given = {name: np.array(a, np.int32) for name, a in arrays.items() if a is not None}
        return {"page_table": self.table, "cache": self.cache, **given}

    def table(self, draw: Draw) -> np.ndarray:
        shape = len(self.lengths), self.width
        pages = draw.rng.permutation(shape[0] * shape[1] + _SPARE_PAGES)[_SPARE_PAGES:]
        return pages.reshape(shape).astype(np.int32)

    def cache(self, draw: Draw) -> PagedCache:
        shape = len(self.lengths) * self.width + _SPARE_PAGES, self.page_size, self.heads[1]
        filled = np.zeros(shape[:2], bool)
        for pages, length in zip(draw.made["page_table"], self.lengths, strict=True):
            places = np.arange(self.freed, min(length, self.width * self.page_size))
            own = np.clip(pages[places // self.page_size], 0, shape[0] - 1)
            filled[own, places % self.page_size] = True

        def leaf(values: np.ndarray, dtype: Any) -> Any:
            junk = -128 if dtype == np.int8 else np.nan
            return np.where(filled[..., None, None], values, junk).astype(jnp.dtype(dtype))

        if self.stored not in CODES:
            floats = (draw.rng.normal(size=(*shape, size)) for size in self.sizes)
            return PagedCache(*(leaf(each, self.stored or draw.dtype) for each in floats))
        levels = (leaf(self._codes(draw, (*shape, s)), LEVELS[self.stored]) for s in self.sizes)
        codes = [each.view(CODES[self.stored]) for each in levels]
        scales = draw.rng.uniform(1, 3, (2, *shape, 1)) / LARGEST_CODE[self.stored]
        return PagedCache(*codes, *(leaf(each, np.float32) for each in scales))

    def _codes(self, draw: Draw, shape: tuple[int, ...]) -> np.ndarray:
        """Every finite code occurs, the subnormal ones too."""
        assert self.stored
        magnitudes = draw.rng.integers(0, 127 + (self.stored == "int8"), shape, np.uint8)
        return magnitudes.view(LEVELS[self.stored]).astype(float) * draw.rng.choice([-1, 1], shape)

    def rows(self, heads: int, size: int) -> Maker:
        made = normal(self.tokens + self.padding, heads, size)
        return edited(made, slice(self.tokens, None), np.nan)

    def near_codes(self, size: int) -> Maker:
        """Vectors that lie far from a tie, so that only one rounding is right. One is zero."""

        def make(draw: Draw) -> np.ndarray:
            assert self.stored
            shape = self.tokens + self.padding, self.heads[1], size
            levels = self._codes(draw, shape) * draw.rng.uniform(0.999, 1, shape)
            levels[..., -1] = LARGEST_CODE[self.stored]
            levels[0, 0], levels[self.tokens :] = 0, np.nan
            return (levels * 2.0 ** draw.rng.integers(-9, 0, (*shape[:2], 1))).astype(np.float32)

        return make


def attend(name: str, batch: Batch, wrt: tuple[str, ...] = (), **options: Any) -> Case:
    arguments = {"query": batch.rows(batch.heads[0], batch.sizes[0]), **batch.arguments()}
    dtypes = (None, "float32")[: 1 + options.get("return_residual", False)]
    made = Case(
        "paged_attention",
        name,
        paged_attention,
        oracle.paged_attention,
        arguments | options,
        wrt,
        roundings=4 if wrt else 3,
        condition=4,
        result_dtypes=dtypes,
    )
    return variants.with_variants(made)


def write(name: str, batch: Batch, **changes: Any) -> Case:
    is_coded = batch.stored in CODES
    new = (batch.near_codes(s) if is_coded else batch.rows(batch.heads[1], s) for s in batch.sizes)
    arguments = batch.arguments() | dict(zip(("key", "value"), new, strict=True)) | changes
    stored = CODES[batch.stored].name if batch.stored in CODES else batch.stored
    dtypes = (stored, stored, *["float32"] * (2 * is_coded))
    return Case(
        "write_cache", name, write_cache, oracle.write_cache, arguments, result_dtypes=dtypes
    )


def _like(batch: Batch, **changes: Any) -> Batch:
    return dataclasses.replace(batch, **changes)


_STEP = Batch([37, 1, 0, 16, 130], padding=2)
_MIXED = Batch([40, 9, 21, 75, 33, 2], [1, 9, 0, 37, 1, 2], padding=3)
_LONG = Batch([700, 290], [1, 70], heads=(6, 2), sizes=(64, 64))
_ODD = _like(_MIXED, heads=(9, 3), sizes=(13, 7), page_size=5)
_LATENT = Batch([50, 20], [1, 3], heads=(40, 1), sizes=(72, 64))
_WILD = Batch([2, 90, -5, 33], [4, 1, -3, 3], padding=1, entries=2)
_SMALL = Batch([40, 17], heads=(4, 2), sizes=(128, 128))
_SMALL_MIXED = _like(_SMALL, new=[1, 5], padding=2)
_SINKS = normal(4, mean=2)


def _stray_pages(batch: Batch) -> Maker:
    return edited(batch.table, ([0, 1, 3], [2, 0, 3]), [-1, 2**31 - 1, -(2**31)])


_SMALL_OPTIONS = {
    "scale": 0.2,
    "local_window_size": 5,
    "logits_soft_cap": 0.5,
    "sinks": _SINKS,
    "return_residual": True,
    "score_mod": variants.buckets(4),
    "mask_mod": variants.GLOBAL_AND_LOCAL,
}

CASES = [
    *attend("one_token_each", _STEP).in_dtypes(["float32", "bfloat16"]),
    *attend("prompts_and_tokens", _MIXED, return_residual=True).in_dtypes(["float32", "bfloat16"]),
    *attend("long", _LONG).in_dtypes(),
    *attend("long_int8", _like(_LONG, stored="int8")).in_dtypes(["bfloat16"]),
    *attend(
        "int8_in_a_window",
        Batch([300, 90, 61], [1, 12, 0], padding=1, stored="int8", sizes=(48, 64), freed=58),
        local_window_size=20,
        sinks=_SINKS,
        return_residual=True,
    ).in_dtypes(["bfloat16"]),
    *attend("long_fp8", _like(_LONG, stored="fp8")).in_dtypes(["float16"]),
    attend("bfloat16_cache", _like(_LONG, stored="bfloat16")),
    *attend("float32_cache", _like(_STEP, stored="float32")).in_dtypes(["bfloat16"]),
    *(attend(f"odd_{s}", _like(_ODD, stored=s)) for s in ("float16", *CODES)),
    *attend("latent", _LATENT, scale=0.1).in_dtypes(["bfloat16"]),
    attend("pages_of_one", Batch([5, 3], [2, 3], page_size=1, heads=(2, 2))),
    *attend(
        "window_over_freed_pages", Batch([300, 90], [1, 12], freed=58), local_window_size=20
    ).in_dtypes(["float32", "bfloat16"]),
    attend("window_of_one", _STEP, local_window_size=(0, 3)),
    attend("window_before_the_query", _MIXED, local_window_size=(9, -2), return_residual=True),
    *attend(
        "sinks_and_cap", _MIXED, sinks=_SINKS, logits_soft_cap=1.5, return_residual=True
    ).in_dtypes(["float32", "bfloat16"]),
    *attend(
        "alibi_global_and_local",
        _LONG,
        score_mod=variants.alibi(6),
        mask_mod=variants.GLOBAL_AND_LOCAL,
        return_residual=True,
    ).in_dtypes(["float32", "bfloat16"]),
    attend(
        "gated_scores_in_documents",
        _MIXED,
        score_mod=variants.gated(6, 80, 80, 4),
        mask_mod=variants.documents(6, 80),
    ),
    attend("buckets_with_gradients", _STEP, ("query",), score_mod=variants.buckets(4)),
    attend("traced_scale", _STEP, scale=np.array(-0.4, np.float32)),
    *attend("stray_pages", _MIXED, page_table=_stray_pages(_MIXED)).in_dtypes(["bfloat16"]),
    *attend("stray_lengths", _WILD, return_residual=True).in_dtypes(["bfloat16"]),
    attend("too_few_rows", _MIXED, query=normal(20, 4, 16)),
    attend("no_new_tokens", Batch([20, 3], [0, 0], padding=4)),
    attend("no_rows", Batch([20], [0])),
    attend("no_sequences", Batch([], padding=2)),
    attend("gradients", _STEP, ("query", "sinks"), sinks=_SINKS, logits_soft_cap=3.0),
    *attend("plain", _SMALL).showing(),
    *(each for f in CODES for each in attend(f, _like(_SMALL, stored=f)).showing()),
    *attend("query_lengths", _SMALL_MIXED).showing("query_lengths"),
    *(
        each
        for name, value in _SMALL_OPTIONS.items()
        for each in attend(name, _SMALL, (), **{name: value}).showing(name)
    ),
    *write("prompts_and_tokens", _MIXED).in_dtypes(),
    write("one_token_each", _STEP),
    *(write(f"{f}_codes", _like(_MIXED, stored=f, sizes=(128, 64))) for f in CODES),
    *(write(f"odd_{s}", _like(_ODD, stored=s)) for s in ("float32", *CODES)),
    *write("float32_cache", _like(_MIXED, stored="float32")).in_dtypes(["bfloat16"]),
    *write("float32_keys", _STEP, key=normal(7, 2, 16, dtype="float32")).in_dtypes(["bfloat16"]),
    write("stray_pages", _MIXED, page_table=_stray_pages(_MIXED)),
    write("stray_lengths", _WILD),
    write("too_few_rows", _MIXED, key=normal(20, 2, 16), value=normal(20, 2, 16)),
    write("no_rows", Batch([20], [0])),
    write("no_sequences", Batch([], padding=2)),
    *write("plain", _SMALL).showing(),
    *(each for f in CODES for each in write(f, _like(_SMALL, stored=f)).showing()),
    *write("query_lengths", _SMALL_MIXED).showing("query_lengths"),
]
