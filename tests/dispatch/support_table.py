"""Writes the table in docs/support.md. Run it after adding a kernel."""

import re
from pathlib import Path

from portakern._dispatch import registry

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
RUN, COMPILED, LOWERED = "run on hardware", "interpreted and compiled", "lowered only"
HEADINGS = {"cpu": "CPU", "cuda": "NVIDIA", "tpu": "TPU", "rocm": "ROCm", "acme": "PJRT plugin"}
# The page says which tests give each of these. A kernel that is missing here is an error.
EVIDENCE = {
    ("cpu", "native"): RUN,
    ("cpu", "xla"): RUN,
    ("cuda", "mosaic_gpu"): COMPILED,
    ("cuda", "cuda"): "emulated and compiled",
    ("cuda", "cublas"): "run on a CPU and compiled",
    ("cuda", "cudnn"): LOWERED,
    ("cuda", "xla"): LOWERED,
    ("tpu", "mosaic_tpu"): COMPILED,
    ("tpu", "xla"): LOWERED,
    ("rocm", "xla"): LOWERED,
    ("acme", "xla"): "run on a CPU plugin",
}
INTERPRETED = "interpreted and lowered"
LESS = {
    ("paged_attention", "mosaic_tpu"): INTERPRETED,
    ("dot_product_attention", "mosaic_tpu"): (
        f"{COMPILED}; with `score_mod` or `mask_mod`, {INTERPRETED}"
    ),
}


def cell(op, platform):
    portable, *kernels = registry.names_on(platform, op)
    names = [*sorted(kernels), portable]
    found = {name: LESS.get((op, name), EVIDENCE[platform, name]) for name in names}
    return "<br>".join(f"`{name}`: {evidence}" for name, evidence in found.items())


def current_page():
    rows = [["Op", *HEADINGS.values()], ["---"] * (1 + len(HEADINGS))]
    rows += [[f"`{op}`", *(cell(op, p) for p in HEADINGS)] for op in sorted(registry._ops)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, count = re.subn(r"^\| Op \|.*\n(\|.*\n)*", table, PAGE.read_text("utf-8"), flags=re.M)
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
