"""Times whole steps of Flax models under `pk.accelerate`, beside plain JAX and PyTorch."""

import argparse
import itertools
import json
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import step_models
import timing
from step_models import MODELS, Model, Wrapper, distance
from timing import ACCELERATED, PLAIN, PYTORCH

import portakern as pk

Row = dict[str, Any]
_SIZES, _MODES = ("large", "small"), ("training", "inference")
_PEERS = {"jax": PLAIN, "eager": "PyTorch eager", "compiled": "PyTorch compiled"}
# Rounding moves a few of a ReLU's million inputs across zero, and each moves a gradient by 1e-3.
_TOLERANCE, _RELU_TOLERANCE, _WITH_RELU = 1e-4, 1e-2, ("MobileNet", "ResNet")


class JaxStep:
    """A compiled step. `first` holds its first call's results, in groups of like scale."""

    def __init__(self, model: Model, mode: str, wrap: Wrapper) -> None:
        function, self._arguments = getattr(model, mode)(wrap)
        self.program, self._carries = function.lower(*self._arguments).compile(), mode == "training"
        self.first = step_models.first_step(self()) if self._carries else [self()]

    def __call__(self) -> Any:
        results = jax.block_until_ready(self.program(*self._arguments))
        if self._carries:
            self._arguments = results[0], *self._arguments[1:]
        return results


def _checked(rival: str, got: Sequence[Any], wanted: Sequence[Any], tolerance: float) -> float:
    errors = list(map(distance, got, wanted))
    if not all(error < tolerance for error in errors):
        raise RuntimeError(f"{rival} is {errors} from plain JAX, and may be {tolerance}.")
    return max(errors)


def _row(name: str, size: str, mode: str, peers: Sequence[str], rounds: int) -> Row:
    """With no rounds, it only compiles and checks."""
    model = step_models.make(name, size)
    ours = JaxStep(model, mode, pk.accelerate)
    rivals: dict[str, Callable[[], Any]] = {ACCELERATED: ours}
    row: Row = {"model": name, "size": size, "mode": mode, "machine": timing.machine()}
    if "jax" in peers:
        rivals[PLAIN] = plain = JaxStep(model, mode, lambda function: function)
        tolerance = _RELU_TOLERANCE if name in _WITH_RELU and mode == "training" else _TOLERANCE
        row["error"] = _checked(ACCELERATED, ours.first, plain.first, tolerance)
    row["temporary_bytes"] = {
        rival: step.program.memory_analysis().temp_size_in_bytes for rival, step in rivals.items()
    }
    for peer in sorted(set(peers) - {"jax"}):
        import torch
        from step_models import twins

        torch.set_num_threads(timing.threads())
        rivals[_PEERS[peer]] = step = getattr(twins, mode)(name, model, peer == "compiled")
        results = step()
        if mode == "inference":  # In training, PyTorch draws other random numbers.
            _checked(_PEERS[peer], [results], ours.first, _TOLERANCE)
    times = timing.in_turns(rivals, rounds, warm_up=False) if rounds else {}
    row["seconds"] = {rival: taken.median for rival, taken in times.items()}
    row["spread"] = {rival: taken.spread for rival, taken in times.items()}
    return row


def keep_programs(folder: Path | None) -> None:
    if folder:
        jax.config.update("jax_compilation_cache_dir", str(folder / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.resolve() / "inductor")


def _rows(name: str, options: argparse.Namespace) -> dict[str, Row]:
    keep_programs(options.cache)
    rows = {}
    for size, mode in itertools.product(options.sizes, options.modes):
        rows[f"{name}, {size}, {mode}"] = row = _row(
            name, size, mode, options.peers, options.rounds
        )
        print(_line(row), flush=True)
    return rows


def ratios(row: Row) -> dict[str, float]:
    """The accelerated step's speed over each peer's. PyTorch's time is the better of its two."""
    found = {}
    for peer in (PLAIN, PYTORCH):
        if times := [taken for rival, taken in row["seconds"].items() if rival.startswith(peer)]:
            found[peer] = min(times) / row["seconds"][ACCELERATED]
    return found


def _line(row: Row) -> str:
    times = ", ".join(f"{rival} {taken * 1e3:.2f}" for rival, taken in row["seconds"].items())
    speeds = ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in ratios(row).items())
    memory = " of ".join(f"{nbytes / 2**20:.1f}" for nbytes in row["temporary_bytes"].values())
    parts = [speeds, times and f"ms: {times}", f"temporary MiB {memory}"]
    parts += [f"error {row['error']:.0e}"] if "error" in row else []
    return f"{row['model']}, {row['size']}, {row['mode']}: {'; '.join(filter(None, parts))}"


def _summary(rows: Mapping[str, Row]) -> Iterator[str]:
    for size, mode, peer in itertools.product(_SIZES, _MODES, (PLAIN, PYTORCH)):
        chosen = [row for row in rows.values() if (row["size"], row["mode"]) == (size, mode)]
        if found := {row["model"]: ratios(row)[peer] for row in chosen if peer in ratios(row)}:
            mean, worst = statistics.geometric_mean(found.values()), min(found, key=found.get)
            yield (
                f"{mode}, {size}, over {peer}: geometric mean of {len(found)} {mean:.2f}, "
                f"worst {worst} {found[worst]:.2f}"
            )


def _table(rows: Mapping[str, Row]) -> Iterator[str]:
    """As docs/performance.md has it."""
    for mode, size in itertools.product(_MODES, _SIZES):
        columns = "Accelerated | Plain JAX | Ratio | PyTorch | Ratio | Temporary MiB"
        yield f"\n| {mode.title()}, {size} | {columns} |"
        yield "|---" * 7 + "|"
        for name in MODELS:
            if (row := rows.get(f"{name}, {size}, {mode}")) and row["seconds"]:
                ours, cells = row["seconds"][ACCELERATED] * 1e3, []
                for ratio in map(ratios(row).get, (PLAIN, PYTORCH)):
                    cells += [figure(ours * ratio), f"**{ratio:.2f}**"] if ratio else ["", ""]
                memory = " of ".join(figure(n / 2**20) for n in row["temporary_bytes"].values())
                yield f"| {' | '.join([name, figure(ours), *cells, memory])} |"


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.{1 if number >= 10 else 2}f}"


def _draw(rows: Mapping[str, Row], path: Path) -> None:
    import chart

    panels = {
        mode.title(): {name: ratios(rows[f"{name}, large, {mode}"]) for name in MODELS}
        for mode in _MODES
    }
    chart.draw(next(iter(rows.values()))["machine"], panels, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sizes", nargs="+", choices=_SIZES, default=_SIZES)
    parser.add_argument("--modes", nargs="+", choices=_MODES, default=_MODES)
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=list(_PEERS))
    parser.add_argument("--rounds", type=int, default=5, help="0 only compiles and checks")
    parser.add_argument("--cache", type=Path, help="keep the compiled programs in this folder")
    parser.add_argument("--json", type=Path, help="add the rows to this file, and sum up all of it")
    parser.add_argument("--table", action="store_true", help="print the rows in Markdown")
    parser.add_argument("--chart", type=Path, help="draw the large rows here; it needs them all")
    options = parser.parse_args()
    rows = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for name in options.models:
        rows |= timing.in_new_process(_rows, name, options)
        if options.json and options.rounds:
            options.json.write_text(json.dumps(rows, indent=2) + "\n")
    print(*_summary(rows), *(_table(rows) if options.table else ()), sep="\n")
    if options.chart:
        _draw(rows, options.chart)


if __name__ == "__main__":
    main()
