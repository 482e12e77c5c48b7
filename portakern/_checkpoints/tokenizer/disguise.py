"""Tells the special tokens that a template wrote from a message's text that spells one.

The message's are disguised while the template runs. Those that then remain are the template's,
and are encoded by aliases that no text can guess.
"""

import functools
import re
import secrets
from collections.abc import Iterable
from typing import Any


class Disguise:
    def __init__(self, special: Iterable[str]) -> None:
        self._special = sorted(special, key=len, reverse=True)
        # Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
        self._secret = f"{secrets.randbits(100):031}"

    def apply(self, value: Any, key: Any = None) -> Any:
        """Plain data, with the first character of each special token in its strings spelt out."""
        if isinstance(value, dict):
            return {self.apply(name): self.apply(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.apply(item) for item in value]
        if not isinstance(value, str) or (key == "role" and value.isidentifier()):
            return value
        text = self._starts.sub(lambda match: self._spelt(match[0]), value)
        # What follows this string in the prompt could complete a token that it only begins.
        end = len(text.rstrip())
        for start in range(max(end - len(self._special[0]), 0), end) if self._special else ():
            if text[start:end] in self._beginnings:
                return text[:start] + self._spelt(text[start]) + self.apply(text[start + 1 :])
        return text

    def removed(self, text: str) -> str:
        return re.sub(rf"{self._secret}(\d{{7}})", lambda match: chr(int(match[1])), text)

    def alias(self, token: str) -> str:
        return f"[{self._secret}x{token.encode().hex()}]"

    def with_aliases(self, text: str) -> str:
        return self._whole.sub(lambda match: self.alias(match[0]), text)

    def _spelt(self, character: str) -> str:
        return f"{self._secret}{ord(character):07}"

    @functools.cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    @functools.cached_property
    def _starts(self) -> re.Pattern[str]:
        firsts = "".join({re.escape(token[0]) for token in self._special})
        return re.compile(f"[{firsts}](?<=(?={self._whole.pattern}).)" if firsts else "(?!)", re.S)

    @functools.cached_property
    def _beginnings(self) -> frozenset[str]:
        marked = (token for token in self._special if not token[0].isalnum())
        return frozenset(token[:end] for token in marked for end in range(1, len(token)))
