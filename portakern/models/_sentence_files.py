"""Reads and writes the subfolders of a sentence-transformers checkpoint."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from portakern._checkpoints import sentence
from portakern._checkpoints.checkpoint import Entry
from portakern._checkpoints.hub import WEIGHTS
from portakern._checkpoints.safetensors import open_file
from portakern._checkpoints.saved.writer import write_tensors
from portakern._checkpoints.source import NOT_FETCHED, Source, read_text
from portakern._checkpoints.tokenizer.files import SETTINGS
from portakern.models._blocks.sentence import PREFIX, modules_in
from portakern.models._family import Config, Family
from portakern.models._model import Model


def open_beside(
    folder: Source, family: Family, files: contextlib.ExitStack
) -> tuple[dict[str, str], dict[str, Entry]]:
    """The texts that go with config.json, and the tensors of any modules in subfolders."""
    texts, needed = sentence.texts_of(folder, *family.files), [*family.files]
    # Other families have no place for the modules, but `export` must not lose them unseen.
    if path := folder.find_optional(sentence.MODULES, beside=WEIGHTS):
        texts[sentence.MODULES] = read_text(path)
    tensors: dict[str, Entry] = {}
    if modules := modules_in(Config(f"{folder.name}/config.json", {}, texts)):
        modules = [module for module in modules if module.folder]
        more, tensors = _open_modules(folder, modules, sentence.MODULES in family.files, files)
        texts |= more
        # sentence-transformers itself fetches nothing for the other modules.
        needed += [x.config for x in modules if x.kind == "Pooling"]
        needed += [name for x in modules if x.has_weights for name in (x.config, x.weights)]
        if texts.keys().isdisjoint(sentence.TRANSFORMER):  # Whatever fetched it sought these too.
            needed += [sentence.OVERALL, SETTINGS, sentence.TRANSFORMER[0]]
    if missing := folder.not_fetched(*needed):
        texts[NOT_FETCHED] = "".join(f"{name}\n" for name in missing)
    elif folder.repository is None:
        texts |= sentence.texts_of(folder, NOT_FETCHED)
    return texts, tensors


def _open_modules(
    folder: Source, modules: list[sentence.Module], has_modules: bool, files: contextlib.ExitStack
) -> tuple[dict[str, str], dict[str, Entry]]:
    tensors: dict[str, Entry] = {}
    texts = sentence.texts_of(folder, sentence.OVERALL, SETTINGS)
    texts |= sentence.transformer_text(folder)
    for module in (x for x in modules if not x.has_weights):
        texts |= sentence.texts_of(folder, module.config)
    for index, module in enumerate(x for x in modules if x.has_weights and has_modules):
        # Without its weights, a module's config is left out too, and `embed` says so.
        if path := folder.find_optional(module.weights, beside=WEIGHTS, is_likely=True):
            texts |= sentence.texts_of(folder, module.config)
            tensors |= {f"{PREFIX}.{index}.{k}": x for k, x in open_file(path, files).items()}
    return texts, tensors


def _modules(model: Model) -> list[sentence.Module]:
    return modules_in(Config("config.json", {}, dict(model._origin.texts)))


def check_exportable(model: Model) -> None:
    """Refuses a model whose modules.json would list a module that is not written."""
    whole = ("Transformer", "Pooling", "Normalize", "Dropout")
    lost = [x for x in _modules(model) if x.folder and x.kind not in whole]
    held = getattr(model._config, "sentence", None)
    obstacle = "only a text encoder has a place for it." if held is None else held.obstacle
    if lost and obstacle:
        raise ValueError(
            f"model cannot be exported without losing its module {lost[0].folder}: {obstacle}"
        )


def writing_modules(
    draft: Path, model: Model, groups: Iterable[dict[str, np.ndarray]]
) -> Iterator[dict[str, np.ndarray]]:
    """Passes on the model's own tensors, and writes its modules' into their subfolders."""
    kept: dict[int, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for group in groups:
        own = {name: x for name, x in group.items() if not name.startswith(f"{PREFIX}.")}
        for name in group.keys() - own.keys():
            _, place, inner = name.split(".", 2)
            kept[int(place)][inner] = group[name]
        yield own
    for index, module in enumerate(x for x in _modules(model) if x.folder and x.has_weights):
        (draft / module.folder).mkdir(parents=True, exist_ok=True)
        write_tensors(kept[index], draft / module.weights, {"format": "pt"})
