"""A vocabulary as plain data, in GGUF's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

SENTENCEPIECE, BYTE_LEVEL = "llama", "gpt2"
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's spelling of a space

# Other names of the rules by which byte-level BPE cuts text into words.
RULE_ALIASES = {
    "starcoder": "smollm",
    "refact": "smollm",
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "deepseek-r1-qwen": "qwen2",
}
# With these, a word that is a token skips the merges, and a text starts with BOS by default.
WHOLE_WORD_RULES = "llama-bpe", "tekken"


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # always one token, even in plain text
    UNUSED = 5
    BYTE = 6  # spelled <0xNN>


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    model: str
    pieces: Sequence[str]
    kinds: Sequence[int]
    scores: Sequence[float] = ()  # SentencePiece's
    merges: Sequence[str] = ()  # byte-level BPE's, best first: two pieces with a space between
    split_rule: str | None = None  # how byte-level BPE cuts text into words
    bos_id: int | None
    end_ids: tuple[int, ...]  # EOS first
    adds_bos: bool
    adds_space: bool  # before the first word, so that it is spelled like any other
    chat_template: str | None = None
