"""What every vocabulary offers, and decoding, which is the same for all of them."""

import codecs
import functools
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from simdrt.tokenizer.wrapping import TEXT, Wrapping

MAX_UTF8_BYTES = 4
TAG = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]")


class Tokenizer(ABC):
    """Encodes and decodes text. Get one from `model.tokenizer` or `simdrt.load_tokenizer`."""

    vocab_size: int
    bos_id: int | None
    _path: Path
    _adds_bos: bool
    _adds_space: bool  # before the first word, so that it is spelled like any other
    _control_ids: frozenset[int]
    _whole_ids: frozenset[int]  # those, and the others that are one token wherever they are spelled
    _end_ids: tuple[int, ...]  # EOS first
    _chat_template: str | None
    _has_bos_rule = True  # its files say whether a text starts with BOS
    _closing_id: int | None = None  # which an encoder puts after each text
    _other_templates: Mapping[str, str] = MappingProxyType({})  # by name, such as "tool_use"
    _special_tokens: Mapping[str, str] = MappingProxyType({})  # spelled, by a template's names
    _n_rows = 0  # of a model's embedding, which may be padded past the vocabulary

    def encode(self, text: str, *, bos: bool | None = None, special: bool = False) -> list[int]:
        """`bos=None` follows the model's rule. Control markers stay text unless `special`."""
        ids = self._encode(checked_text(text), special)
        if bos is None:
            bos = self._adds_bos and ids[:1] != [self.bos_id]
        if not bos:
            return ids
        if self.bos_id is None:
            raise ValueError("this vocabulary has no BOS token")
        return [self.bos_id, *ids]

    def decode(self, token_ids: Iterable[int], *, special: bool = False) -> str:
        """Control tokens are left out unless `special`. Broken UTF-8 becomes U+FFFD."""
        decoder = StreamDecoder(self, special)
        ids = checked_ids(token_ids, max(self.vocab_size, self._n_rows))
        return "".join(map(decoder.add, ids)) + decoder.flush()

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        template_vars: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids of a conversation in the model's own form, or else in a likely one.

        Each message has a "role" and a "content". `add_generation_prompt` opens the assistant's
        turn. Control markers in the messages stay text.
        """
        from simdrt.tokenizer.chat_template import chat_ids  # imports Jinja

        if not isinstance(messages, list | tuple) or not all(
            isinstance(m, Mapping) for m in messages
        ):
            raise TypeError("messages must be a list of dicts")
        if not messages or not all(
            isinstance(m.get(key), str) for m in messages for key in ("role", "content")
        ):
            raise ValueError(
                "there must be messages, each with a text for its role and its content"
            )
        chat = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return chat_ids(self, {"tools": None, "documents": None, **(template_vars or {}), **chat})

    def _encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(text, False) for text in texts]

    def _wrapping(self, n_texts: int) -> Wrapping:
        """An encoder's. RoBERTa's kind has two markers between a pair, and BERT's one."""
        start, end = self.bos_id if self._adds_bos else None, self._closing_id
        again = end if end is not None and self._spelling(end) == "</s>" else None
        return Wrapping.of(*[(start, TEXT, end), (again, TEXT, end)][:n_texts])

    def _markers(self) -> dict[str, int]:
        """The control tokens, by their spellings."""
        markers = {self._spelling(token): token for token in self._control_ids}
        return {spelling: token for spelling, token in markers.items() if spelling}

    @functools.cached_property
    def _tags(self) -> dict[str, int]:
        """The tokens that look like markers, as <think> does, whether or not they are control."""
        pieces = ((self._spelling(token), token) for token in self._whole_ids)
        return {spelling: token for spelling, token in pieces if TAG.fullmatch(spelling)}

    def _spelling(self, token: int) -> str:
        return self._piece(token).decode(errors="replace")

    def _named_tokens(self) -> Mapping[str, str]:
        """As a template knows them."""
        return self._special_tokens or self._bos_and_eos()

    def _bos_and_eos(self) -> dict[str, str]:
        ids = {"bos_token": self.bos_id, "eos_token": next(iter(self._end_ids), None)}
        return {name: self._spelling(token) for name, token in ids.items() if token is not None}

    def _has_same_tokens(self, other: "Tokenizer") -> bool:
        """A file may pad one vocabulary with unused tokens."""
        shared = range(min(self.vocab_size, other.vocab_size))
        return all(self._piece(token) == other._piece(token) for token in shared)

    def _encode_continuation(self, text: str, is_at_start: bool = False) -> list[int]:
        """The ids of text that follows other text: no BOS, and no space that it does not have."""
        if is_at_start or not self._adds_space:
            return self.encode(text, bos=False)
        # The added space goes before the newline, which merges with nothing in such a vocabulary.
        return self.encode("\n" + checked_text(text), bos=False)[
            len(self.encode("\n", bos=False)) :
        ]

    @abstractmethod
    def _encode(self, text: str, special: bool) -> list[int]: ...

    @abstractmethod
    def _encode_parts(self, parts: Sequence[str], markers: Mapping[str, int]) -> list[int]:
        """Texts and `markers` take turns, a text first. A marker inside a text stays text."""

    @abstractmethod
    def _piece(self, token: int) -> bytes:
        """A token's bytes, which need not be whole characters."""


class StreamDecoder:
    """Turns tokens into text one at a time, holding a character back until it is whole."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        special: bool = False,
        after: Sequence[int] = (),
        is_at_start: bool = True,  # where a vocabulary may add a space that is not the text's
    ) -> None:
        """`after` is the tokens that came before, which may end in the middle of a character."""
        self._tokenizer, self._is_at_start = tokenizer, is_at_start
        self._hidden = frozenset() if special else tokenizer._control_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in after[-MAX_UTF8_BYTES:]:
            self.add(token)
            self._is_at_start = token == tokenizer.bos_id

    def add(self, token: int) -> str:
        tokenizer, was_at_start = self._tokenizer, self._is_at_start
        is_bos = token == tokenizer.bos_id
        # A model's embedding may be padded past the vocabulary.
        if token in self._hidden or token >= tokenizer.vocab_size:
            self._is_at_start = was_at_start or is_bos
            return ""
        self._is_at_start, piece = is_bos, tokenizer._piece(token)
        if was_at_start and tokenizer._adds_space:
            piece = piece.removeprefix(b" ")
        return self._utf8.decode(piece)

    def hidden_spelling(self, token: int) -> str:
        """Of a token that `add` leaves out."""
        return self._tokenizer._spelling(token) if token in self._hidden else ""

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def marker_pattern(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, as a group, so that `split` keeps it."""
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
    return text


def checked_ids(token_ids: Iterable[int], vocab_size: int) -> list[int]:
    """Native code checks no bounds, so every id from outside comes through here."""
    if isinstance(token_ids, str | bytes | bytearray) or not isinstance(token_ids, Iterable):
        raise TypeError(f"expected a sequence of token ids, not {type(token_ids).__name__}")
    try:
        ids = list(map(operator.index, token_ids))
    except TypeError as error:
        raise TypeError(f"token ids must be integers: {error}") from None
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise ValueError(
                f"token id {token} is out of range: ids run from 0 to {vocab_size - 1}"
            )
    return ids
