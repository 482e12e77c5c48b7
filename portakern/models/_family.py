"""What a family of models is. Loading, saving, export and generation know nothing else of one."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from portakern._checkpoints.gguf.file import GgufFile
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import NOT_FETCHED, parse_json

_Conversion = Callable[[np.ndarray, Any], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    """The values of config.json, with the texts of the family's other `files`."""

    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def not_fetched(self) -> list[str]:
        """The files that the source may have, but that were out of reach when it was loaded."""
        return self.texts.get(NOT_FETCHED, "").splitlines()

    def file(self, name: str) -> Settings:
        """One of those files' values; none if the checkpoint lacks it."""
        path = self._beside(name)
        return Settings(path, parse_json(self.texts.get(name, "{}"), path))

    def listed(self, name: str) -> list[Settings]:
        """As `file`, for one that holds a list of objects."""
        path = self._beside(name)
        items = parse_json(f'{{"items": {self.texts.get(name, "[]")}}}', path)["items"]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ValueError(f"{path} must hold a list of JSON objects.")
        return [Settings(path, item) for item in items]

    def _beside(self, name: str) -> str:
        return str(self.path).removesuffix("config.json") + name

    def under(
        self, defaults: Mapping[str, Any], fixed: Mapping[str, Any] | None = None
    ) -> "Config":
        """`defaults` are for the keys that the file leaves out, and `fixed` overrules it."""
        return dataclasses.replace(self, values={**defaults, **self.values, **(fixed or {})})


@dataclasses.dataclass(frozen=True)
class Stored:
    """How a file holds a weight, if not as one tensor [outputs, inputs].

    Attributes:
      name: the tensor's. `*` stands for a layer's number and `#` for an expert's.
      rows: from the settings, which of the tensor's outputs are this weight's, in its order.
      inputs: likewise for a matrix's inputs, all of which it must name. `export` does not read it.
      transposed: whether a float tensor is [inputs, outputs].
      read: turns a float tensor, given with the settings, into the usual one. A quantized
        tensor is first made floats, and a bias is left alone.
      write: the inverse of `read`, for `export` and for a `read` that changes the shape.
      is_module: whether Transformers' module has this name and not the first, as PEFT sees it.
    """

    name: str
    _: dataclasses.KW_ONLY
    rows: Callable[[Any], slice | np.ndarray] | None = None
    inputs: Callable[[Any], np.ndarray] | None = None
    transposed: bool = False
    read: _Conversion | None = None
    write: _Conversion | None = None
    is_module: bool = False


Forms = str | Stored | Sequence[str | Stored]


@dataclasses.dataclass(frozen=True)
class Weight:
    """A row of a family's table. It is passed over where the model has nothing at its path.

    Attributes:
      path: the attributes that lead to a parameter, or to a linear layer, an embedding or a norm.
        `*` stands for a place in a list. A layer's names get ".weight" and ".bias" added.
      transformers: its name there, or several that are tried in turn. `export` writes the first.
      gguf: likewise.
      axes: a name or None for each axis of the parameter, of which a mesh splits the named one.
        If a setting has that name, the mesh must divide it. A matrix over "vocabulary" keeps 8
        bits. A bare parameter is a matrix only if it has axes, and just this many.
      quantize: False keeps a matrix or an embedding in floats.
      cast: False keeps its stored dtype, whatever `load` is given.
      tied_to: the path of the embedding that stands for this head under `tied_embeddings`.
    """

    path: str
    transformers: Forms
    gguf: Forms = ()
    axes: tuple[str | None, ...] = ()
    _: dataclasses.KW_ONLY
    quantize: bool = True
    cast: bool = True
    tied_to: str | None = None

    def forms(self, column: str) -> list[Stored]:
        given = getattr(self, column)
        listed = [given] if isinstance(given, str | Stored) else given
        return [Stored(form) if isinstance(form, str) else form for form in listed]


@dataclasses.dataclass(frozen=True)
class Family:
    """The models of one `model_type`.

    Attributes:
      model_type: as in config.json.
      architectures: Transformers' classes. A checkpoint with another kind of head is refused.
      settings: reads a `Config` into a frozen dataclass.
      module: builds a `Model` from those settings and a `Parts`.
      weights: the table. Of two rows for one parameter, the first counts.
      gguf: for each GGUF architecture, what gives the config.json of a `GgufFile`.
      prefixes: wrappers' names, which may or may not stand before a tensor's.
      ignored: a pattern that is found in the names of tensors that the model does without, or
        a function that gives one from the settings.
      files: the files beside config.json that `settings` reads, or that `export` must pass on.
      unwrap: gives the config.json to use in place of the checkpoint's. It may name another
        family with the same paths, as may a GGUF file's.
      fit: gives the config's keys that follow from which tensors there are. It is given their
        names without `prefixes`.
      is_headless: says from the settings whether Transformers' class is the bare model, in which
        names lack the first of `prefixes`.
    """

    model_type: str
    architectures: Sequence[str]
    settings: Callable[[Config], Any]
    module: Callable[..., Any]
    weights: Sequence[Weight]
    _: dataclasses.KW_ONLY
    gguf: Mapping[str, Callable[[GgufFile], dict[str, Any]]] = dataclasses.field(
        default_factory=dict
    )
    prefixes: Sequence[str] = ("model",)
    # Older writers saved these, which follow from the config.
    ignored: str | Callable[[Any], str] = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    files: Sequence[str] = ("generation_config.json",)
    unwrap: Callable[[Config], dict[str, Any]] | None = None
    fit: Callable[[Config, Collection[str]], dict[str, Any]] | None = None
    is_headless: Callable[[Any], bool] | None = None

    def name_in_transformers(self, name: str, settings: Any) -> str:
        """From the name in the table."""
        is_bare = self.is_headless is not None and self.is_headless(settings)
        return name.removeprefix(f"{self.prefixes[0]}.") if is_bare else name
