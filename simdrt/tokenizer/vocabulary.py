"""A vocabulary as plain data, in GGUF's terms."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum, StrEnum
from typing import Any

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's spelling of a space
MAX_TOKENS = 2**22


class Scheme(StrEnum):
    """How text becomes tokens."""

    SENTENCEPIECE = "llama"
    GEMMA_4 = "gemma4"  # SentencePiece's pieces, with a list of merges in place of scores
    BYTE_LEVEL = "gpt2"
    WORDPIECE = "bert"
    UNIGRAM = "t5"


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # always one token, even in plain text
    UNUSED = 5
    BYTE = 6  # spelled <0xNN>


class Prepend(StrEnum):
    """Which parts of a text get a space in front. Added tokens cut it into those parts."""

    NEVER = "never"
    FIRST = "first"  # these two, unless the part starts with a space
    ALWAYS = "always"
    EVEN_TO_A_SPACE = "even_to_a_space"  # as SentencePiece and llama.cpp have it


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Conventions:
    """How a model frames its texts. Models with the same tokens may differ in these."""

    bos_id: int | None = None
    adds_bos: bool = False
    end_ids: tuple[int, ...] = ()  # EOS first
    closing_id: int | None = None  # which an encoder puts after each text
    chat_template: str | None = None
    other_templates: Mapping[str, str] = field(default_factory=dict)  # by name, such as "tool_use"
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # by a template's names
    fill_ids: Mapping[str, int] = field(default_factory=dict)  # by their roles in `filling.py`

    def __post_init__(self) -> None:
        object.__setattr__(self, "adds_bos", self.adds_bos and self.bos_id is not None)

    def conventions(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Conventions)}


@dataclass(frozen=True, kw_only=True)
class Vocabulary(Conventions):
    model: str  # a `Scheme`, unless a file has an unknown one
    pieces: Sequence[str]
    kinds: Sequence[int]
    scores: Sequence[float] = ()  # SentencePiece's
    merges: Sequence[str] = ()  # the others', best first: two pieces with a space between
    split_rule: str | None = None  # how byte-level BPE cuts text into words
    uses_nfc: bool = False  # byte-level BPE first composes letters with their accents
    adds_space: bool  # before the first word, so that it is spelled like any other
    prepend: Prepend | None = None  # only of one that came from the `tokenizers` library
    strips_after: frozenset[int] = frozenset()  # markers that swallow the whitespace after them
    description: str | None = None  # a whole tokenizer.json, which overrules the lists
    # The rest is for encoders.
    unknown_id: int = 0
    lowercases: bool = True  # these two are WordPiece's
    strips_accents: bool = True
    character_map: bytes = b""  # Unigram's normaliser, as SentencePiece compiles it


def splits(piece: str, pieces: Container[str]) -> list[tuple[str, str]]:
    """The pairs of `pieces` that make it."""
    cuts = range(1, len(piece))
    return [(piece[:n], piece[n:]) for n in cuts if piece[:n] in pieces and piece[n:] in pieces]
