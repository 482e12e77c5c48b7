"""The files in which sentence-transformers keeps the steps that follow a model."""

from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

from portakern._checkpoints.hub import WEIGHTS
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import Source, read_json, read_text

MODULES = "modules.json"
OVERALL = "config_sentence_transformers.json"
# The first module's settings. Early releases named the file after the model.
TRANSFORMER = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")
)


class Module(NamedTuple):
    """An entry of modules.json. A class from another package keeps its whole name as `kind`."""

    kind: str
    folder: str

    @classmethod
    def of(cls, entry: Settings) -> "Module":
        kind = str(entry.get("type"))
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]

        def is_inside(folder: object) -> bool:
            paths = PurePosixPath(str(folder)), PureWindowsPath(str(folder))
            is_name = isinstance(folder, str) and "\0" not in folder
            return is_name and not any(path.anchor or ".." in path.parts for path in paths)

        folder = entry.expect("path", "", is_inside, "a folder inside the model's")
        return cls(kind, "/".join(PurePosixPath(folder).parts))

    @property
    def config(self) -> str:
        return f"{self.folder}/config.json"

    @property
    def weights(self) -> str:
        return f"{self.folder}/model.safetensors"

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")


def texts_of(folder: Source, *names: str) -> dict[str, str]:
    """Those that exist. A model that Transformers cached lacks them all, so the hub is asked."""
    paths = {name: folder.find_optional(name, beside=WEIGHTS, is_likely=True) for name in names}
    return {name: read_text(path) for name, path in paths.items() if path}


def transformer_text(folder: Source) -> dict[str, str]:
    return next(filter(None, (texts_of(folder, name) for name in TRANSFORMER)), {})


def lowers_case(folder: Source, beside: str) -> bool:
    """Whether texts are to be put in lower case before the tokenizer, the file `beside`."""
    if folder.find_optional(MODULES, beside=[beside]) is None:
        return False
    paths = (folder.find_optional(name, beside=[beside]) for name in TRANSFORMER)
    path = next(filter(None, paths), None)
    return Settings(path, read_json(path)).flag("do_lower_case")
