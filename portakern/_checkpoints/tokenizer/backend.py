"""The `tokenizers` library, in either of its interfaces, with the side files applied."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from portakern._checkpoints import optional_import
from portakern._checkpoints.gguf.vocabulary import SHOWN_AS, byte_level_alphabet
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import check_items, one_line
from portakern._checkpoints.tokenizer.disguise import Disguise
from portakern._checkpoints.tokenizer.files import MOST_DEFINITION_ITEMS, in_lower_case
from portakern._checkpoints.tokenizer.special import FLAGS, SideTokens, Token

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Any unfinished character goes on with one of these bytes.
_CONTINUATIONS = (0x80, 0xA0)


class Backend:
    def __init__(self, name: str, definition: str, side: SideTokens, settings: Settings) -> None:
        check_items(definition, name, MOST_DEFINITION_ITEMS)
        self._name, self._definition, self.named = name, definition, side.named
        self._side, self.settings = side, settings
        self._parses_special = not settings.flag("split_special_tokens")
        self._library = self._build([])
        known = {token["content"]: token for token in self._added().values()}
        changes = {t["content"]: t for t in side.overriding if t != known.get(t["content"])}
        for token in side.additional if SHOWN_AS not in settings.values else ():
            if token["content"] not in known:
                changes.setdefault(token["content"], token)
        self._changes = list(changes.values())
        if changes:
            self._library = self._build(self._changes)
        self._special = {index: t for index, t in self._added().items() if t["special"]}
        self.disguise = Disguise(token["content"] for token in self._special.values())
        shown_as = settings.section(SHOWN_AS)
        self._shown_as = {int(key): shown_as.integers(key) for key in shown_as.values}
        fallback = [self.token_id(f"<0x{byte:02X}>") for byte in range(256)]
        self._byte_of = {} if None in fallback else {t: byte for byte, t in enumerate(fallback)}
        self._byte_tokens = (
            fallback if self._byte_of else list(map(self.token_id, byte_level_alphabet()))
        )

    @functools.cached_property
    def lowering(self) -> "Backend":
        """One that puts each text in lower case first."""
        definition = in_lower_case(self._definition, self._name)
        if definition is self._definition:
            return self
        return Backend(self._name, definition, self._side, self.settings)

    @functools.cached_property
    def guidance(self) -> Any:
        """The vocabulary as llguidance has it, with each token's bytes."""
        llguidance = optional_import("llguidance")
        return llguidance.LLTokenizer(self._definition, eos_token=min(self._special, default=0))

    @functools.cached_property
    def is_text(self) -> np.ndarray:
        """For each token that llguidance knows, whether it decodes to what llguidance expects."""
        is_text = np.ones(self.guidance.vocab_size, bool)
        others = *self._special, *self._shown_as, self.guidance.eos_token
        is_text[[token for token in others if token < len(is_text)]] = False
        return is_text

    def token_bytes(self, token: int) -> bytes:
        if token in self._special or token >= self.guidance.vocab_size:
            return (self._library.id_to_token(token) or "").encode()
        return bytes(self.guidance.decode_bytes([token]))

    def token_id(self, text: str) -> int | None:
        return self._library.token_to_id(text)  # type: ignore[no-any-return]

    def encode(self, text: str, add_special_tokens: bool, parse_special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The text is not valid Unicode: {error}.") from None
        if parse_special and self._parses_special:
            return list(self._library.encode(text, add_special_tokens=add_special_tokens).ids)
        encode, real = self._literal
        return [real.get(t, t) for t in encode(text, add_special_tokens=add_special_tokens).ids]

    def encode_disguised(self, text: str) -> list[int]:
        """What spells a special token becomes it, but what was disguised stays text."""
        if self._parses_special:
            text = self.disguise.with_aliases(text)
        return self.encode(self.disguise.removed(text), False, False)

    def is_silent(self, token: int) -> bool:
        if not 0 <= token < 2**32 or token in self._special:
            return True
        return self._shown_as.get(token) == () or self._library.id_to_token(token) is None

    def decode(self, tokens: Iterable[int]) -> str:
        shown = (self._shown_as.get(t, (t,)) for t in tokens if not self.is_silent(t))
        row: list[Any] = []
        for is_bytes, run in itertools.groupby(
            itertools.chain.from_iterable(shown), self._byte_of.__contains__
        ):
            if is_bytes:
                # For one bad byte, the library would replace every character of the run.
                mended = bytes(self._byte_of[t] for t in run).decode(errors="replace").encode()
                row += (self._byte_tokens[byte] for byte in mended)
            else:
                row += run
        return str(self._library.decode(row))

    def ends_inside_a_character(self, tokens: list[int], text: str) -> bool:
        """Then one more byte can join that character, and leave `text` no longer."""
        following = (self._byte_tokens[byte] for byte in _CONTINUATIONS)
        return text.endswith(_BROKEN) and any(
            t is not None and len(self.decode([*tokens, t])) == len(text) for t in following
        )

    @functools.cached_property
    def _literal(self) -> tuple[Any, dict[int, int]]:
        """An `encode` that knows special tokens only by their aliases, and each alias's real id."""
        matching = {"single_word": False, "normalized": False, "special": False}
        aliases = {
            index: token | matching | {"content": self.disguise.alias(token["content"])}
            for index, token in self._special.items()
        }
        library = self._build([*self._changes, *aliases.values()])
        real = {library.token_to_id(alias["content"]): index for index, alias in aliases.items()}
        if hasattr(library, "encode_special_tokens"):  # before version 1
            library.encode_special_tokens = True
            return library.encode, real
        return functools.partial(library.encode, encode_special_tokens=True), real

    def _added(self) -> dict[int, Token]:
        library = self._library
        table = getattr(library, "added_tokens", None)
        tokens = library.get_added_tokens_decoder() if table is None else table
        return {i: {key: getattr(t, key) for key in ("content", *FLAGS)} for i, t in tokens.items()}

    def _build(self, tokens: list[Token]) -> Any:
        tokenizers = optional_import("tokenizers")
        try:
            library = tokenizers.Tokenizer.from_str(self._definition)
            library.add_tokens([tokenizers.AddedToken(**token) for token in tokens])
            if hasattr(library, "compile"):  # from version 1
                library.truncation = library.padding = None
                return library.compile()
            library.no_truncation()
            library.no_padding()
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{self._name} is not a tokenizer: {one_line(error)}") from None
        return library
