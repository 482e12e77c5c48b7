"""Loads pretrained models, and runs, serves and stores them."""

from portakern import _flax  # noqa: F401
from portakern.models._constraints import Constraint, Grammar
from portakern.models._embed import embed
from portakern.models._engine import Engine
from portakern.models._engine.events import Event, RequestError
from portakern.models._export import export
from portakern.models._generate import generate, stream
from portakern.models._gguf import load_gguf_weight
from portakern.models._import import import_weight
from portakern.models._load import load, load_tokenizer
from portakern.models._registry import register_family
from portakern.models._save import save
from portakern.models._score import score

__all__ = [
    "Constraint",
    "Engine",
    "Event",
    "Grammar",
    "RequestError",
    "embed",
    "export",
    "generate",
    "import_weight",
    "load",
    "load_gguf_weight",
    "load_tokenizer",
    "register_family",
    "save",
    "score",
    "stream",
]
