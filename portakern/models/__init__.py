"""Loads pretrained decoders and generates text with them."""

from portakern.models._generate import generate, stream
from portakern.models._load import load, load_tokenizer

__all__ = ["generate", "load", "load_tokenizer", "stream"]
