"""Opens a checkpoint of any kind, and finds its family and its settings. It reads only headers."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from portakern._checkpoints.checkpoint import Entry
from portakern._checkpoints.gguf.container import Container, is_gguf, open_container
from portakern._checkpoints.gguf.file import GgufFile
from portakern._checkpoints.gguf.metadata import Metadata
from portakern._checkpoints.quantized import import_tensors
from portakern._checkpoints.safetensors import open_tensors
from portakern._checkpoints.saved import codes, manifest, weights
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import Source, read_json, refuse_revision
from portakern.models import _registry, _sentence_files, _version_1
from portakern.models._family import Config, Family, Weight
from portakern.models._model import Origin

_HEAD = re.compile(r"For[A-Z]\w*")
_OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclasses.dataclass(frozen=True)
class Opened:
    """The tensors have the names in that `column` of `table`, or with None the parameters' paths.

    The activations' `dtype`, and `input_formats` by tensor, apply unless the caller names others.
    `wrapper` is Transformers' class, if only the language model inside it is read. `ignored`
    are the tensors that this model does without, and `overlay` has an adapter's whole tensors.
    `export` is the folder, its note and its own tensors, if it has codes beside its floats.
    """

    name: str
    origin: Origin
    settings: Any
    table: Sequence[Weight]
    column: str | None
    tensors: Mapping[str, Entry]
    prefixes: Sequence[str] = ()
    dtype: Any = None
    input_formats: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    wrapper: str | None = None
    ignored: Mapping[str, Entry] = dataclasses.field(default_factory=dict)
    overlay: "Opened | None" = None
    export: tuple[Source, Settings, Mapping[str, Entry]] | None = None

    def find(self, name: str) -> Entry | None:
        return self.tensors.get(bare_name(name, self.prefixes))


def open_model(
    source: str | os.PathLike[str], files: contextlib.ExitStack, revision: str | None = None
) -> Opened:
    """The tensors can be read until `files` is closed."""
    if is_gguf(source):
        refuse_revision(source, revision)
        return _open_gguf(os.fspath(source), open_container(source, files))
    folder = Source(source, revision)
    is_saved = manifest.is_manifest(folder.require(manifest.NAME))
    return _open_saved(folder, files) if is_saved else _open_transformers(folder, files)


def read_settings(config: Config) -> tuple[Origin, Any]:
    family = _registry.family_in(config)
    return Origin.of(family, config), family.settings(config)


def _open_gguf(name: str, container: Container) -> Opened:
    owners = {kind: family for family in _registry.families() for kind in family.gguf}
    try:
        kind = Metadata(container, "general").one_of("architecture", None, sorted(owners))
    except ValueError as error:
        raise ValueError(f"{error} {_registry.HOW_TO_ADD}") from None
    family, file = owners[kind], GgufFile(container, kind)
    config = Config(file.path, {"model_type": family.model_type} | family.gguf[kind](file))
    return Opened(name, *read_settings(config), family.weights, "gguf", file.tensors)


def _open_saved(folder: Source, files: contextlib.ExitStack) -> Opened:
    saved = manifest.read_manifest(path := folder.require(manifest.NAME))
    if saved.family is None:
        values = _version_1.as_config(_version_1.read(Config(path, saved.settings)))
        origin, settings = read_settings(Config(path, values))
        table, column = _version_1.FAMILY.weights, "transformers"
    else:
        origin, settings = read_settings(
            Config(path, saved.settings | {"model_type": saved.family}, saved.texts)
        )
        table, column = origin.family.weights, None
    entries = weights.open_weights(path, saved.weights, open_tensors(folder, files))
    formats = {name: entry.input_format for name, entry in entries.items() if entry.input_format}
    return Opened(folder.name, origin, settings, table, column, entries, (), saved.dtype, formats)


def _open_transformers(folder: Source, files: contextlib.ExitStack) -> Opened:
    given = Settings(path := folder.require("config.json"), read_json(path))
    family = _registry.family_in(given)
    _check_architectures(given, family)
    texts, more = _sentence_files.open_beside(folder, family, files)
    config = Config(path, given.values, texts)
    if family.unwrap is not None:
        config = dataclasses.replace(config, values=family.unwrap(config))
    origin, settings = read_settings(config)
    tensors = {**import_tensors(folder, open_tensors(folder, files)), **more}
    if family.fit is not None:
        names = {bare_name(name, family.prefixes) for name in tensors}
        origin, settings = read_settings(config := config.under({}, family.fit(config, names)))
    ignored = {
        bare_name(name, family.prefixes): tensors.pop(name)
        for name in list(tensors)
        if is_ignored(name, family, settings)
    }
    tensors = _by_bare_name(tensors, family)
    if getattr(settings, "tied_embeddings", False) and not _tie(tensors, family):
        config = config.under({}, {"tie_word_embeddings": False})
        origin = Origin.of(origin.family, config)
        settings = dataclasses.replace(settings, tied_embeddings=False)
    table, prefixes = family.weights, family.prefixes
    wrapper = family.architectures[0] if family.unwrap and given.get("text_config") else None
    opened = Opened(folder.name, origin, settings, table, "transformers", tensors, prefixes)
    export = (folder, given.section(codes.KEY), tensors) if given.get(codes.KEY) else None
    return dataclasses.replace(opened, wrapper=wrapper, ignored=ignored, export=export)


def _check_architectures(config: Settings, family: Family) -> None:
    known = list(family.architectures)

    def is_this_family(names: Any) -> bool:
        """A class is another model if it has another head, or code of its own."""
        if config.get("auto_map"):
            return isinstance(names, list) and all(name in known for name in names)
        return set(_HEAD.findall(str(names))) <= set(_HEAD.findall(str(known)))

    config.expect("architectures", [], is_this_family, " or ".join(str([x]) for x in known))


def bare_name(name: str, prefixes: Sequence[str]) -> str:
    """A model saved without its head lacks a prefix, and a wrapped one has more."""
    while (parts := name.partition("."))[0] in prefixes and parts[2]:
        name = parts[2]
    for old, new in _OLD_NORMS.items():
        name = name.replace(old, new)
    return name


def is_ignored(name: str, family: Family, settings: Any) -> bool:
    pattern = family.ignored if isinstance(family.ignored, str) else family.ignored(settings)
    return bool(pattern and re.search(pattern, name))


def _by_bare_name(tensors: Mapping[str, Entry], family: Family) -> dict[str, Entry]:
    renamed: dict[str, Entry] = {}
    for name, entry in tensors.items():
        if (other := renamed.setdefault(bare_name(name, family.prefixes), entry)) is not entry:
            raise ValueError(f"{entry.path}: tensor {entry.name} takes the place of {other.name}.")
    return renamed


def _tie(tensors: dict[str, Entry], family: Family) -> bool:
    """Leaves one of a tied pair. As in Transformers, a head that differs is not tied after all."""

    def name_at(path: str | None) -> str:
        row = next(row for row in family.weights if row.path == path)
        return bare_name(f"{row.forms('transformers')[0].name}.weight", family.prefixes)

    for row in (row for row in family.weights if row.tied_to):
        head, table = name_at(row.path), name_at(row.tied_to)
        if head in tensors:
            if table in tensors and not _are_equal(tensors[table], tensors[head]):
                return False
            tensors.setdefault(table, tensors.pop(head))
    return True


def _are_equal(first: Entry, second: Entry) -> bool:
    if first.format or second.format or first.shape != second.shape:
        return False
    first.check_type()
    second.check_type()
    one, other = np.asarray(first.read()), np.asarray(second.read())
    return bool(np.equal(one, other, signature="ff->?").all())
