"""Fill in the middle: the markers that a code model knows, and the prompt that they frame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from simdrt.tokenizer.codec import checked_text
from simdrt.tokenizer.vocabulary import SPACE_MARK

if TYPE_CHECKING:
    from simdrt.tokenizer.base import Tokenizer

# The markers' roles, as GGUF's keys name them: before the prefix, the suffix and the middle;
# padding; and before the name of a repository and of a file.
ROLES = "pre", "suf", "mid", "pad", "rep", "sep"
NEEDED = frozenset(ROLES[:3])

# In that order. A vocabulary has the first three of a line, and perhaps the others.
SPELLINGS = [
    "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>",  # Qwen
    "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|reponame|> <|filename|>",  # Granite
    "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> - - <|file_separator|>",  # CodeGemma
    "<fim_prefix> <fim_suffix> <fim_middle> <fim_pad> <repo_name> <file_sep>",  # StarCoder 2
    "<fim_prefix> <fim_suffix> <fim_middle> <fim_pad> <reponame> <filename>",  # StarCoder
    "<fim-prefix> <fim-suffix> <fim-middle> <fim-pad>",  # SantaCoder
    "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>",  # DeepSeek  # noqa: RUF001
    "<PRE> <SUF> <MID>",  # Code Llama, where each starts with a space
    "[PREFIX] [SUFFIX] [MIDDLE]",  # Codestral
    "<|code_prefix|> <|code_suffix|> <|code_middle|>",  # GLM
    "<|prefix|> <|suffix|> <|middle|>",  # Falcon-H1
]
SUFFIX_FIRST = "[SUFFIX]"  # Codestral reads the suffix, then the prefix, and goes straight on
ENDS = "<EOT>", "<|EOT|>", "<|endoftext|>", "<|end_of_text|>"  # a chat model may not list them
REPOSITORY, FILE = "project", "file"  # the names that no caller gives

Files = Sequence[tuple[str, str]]  # names and texts


def by_spelling(spellings: Iterable[tuple[int, str]]) -> dict[str, int]:
    """Tokens, by what they spell after any space."""
    return {spelling.lstrip(f" {SPACE_MARK}"): token for token, spelling in spellings}


def known_markers(tokens: Mapping[str, int]) -> dict[str, int]:
    """By their roles, from the line of `SPELLINGS` that fits best."""
    lines = (zip(ROLES, line.split(), strict=False) for line in SPELLINGS)
    found = ({role: tokens[s] for role, s in line if s != "-" and s in tokens} for line in lines)
    return max((each for each in found if each.keys() >= NEEDED), key=len, default={})


class Filler:
    """Lays out a prompt whose continuation is the text between a prefix and a suffix."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer, codec = tokenizer, tokenizer.codec
        tokens = by_spelling((token, codec.spelling(token)) for token in codec.whole_ids)
        self._markers = known_markers(tokens) | dict(tokenizer.fill_ids)
        self.can_fill = self._markers.keys() >= NEEDED
        # After the middle, a model may begin another file or another gap.
        self.end_ids = frozenset(
            [*self._markers.values(), *(tokens[s] for s in ENDS if s in tokens)]
        )
        # Many vocabularies find these in plain text, as they are not control tokens.
        guarded = (self.end_ids & codec.whole_ids) - codec.control_ids
        self._guarded = {codec.spelling(token): token for token in guarded}

    def prompt(
        self, prefix: str | list[int], suffix: str, files: Files = (), special: bool = False
    ) -> list[int]:
        """Ids that are such a prompt already, with this suffix, stay as they are."""
        if not self.can_fill:
            raise ValueError(
                "the model cannot fill in the middle, since its vocabulary has no markers for a "
                "prefix and a suffix; use a code model, or give no suffix"
            )
        tokenizer, markers = self._tokenizer, self._markers
        is_suffix_first = tokenizer.codec.spelling(markers["suf"]) == SUFFIX_FIRST
        closing = markers["pre" if is_suffix_first else "mid"]
        after = [markers["suf"], *self._continuation(suffix, special), closing]
        if not isinstance(prefix, str) and markers["suf"] in prefix:
            if files or prefix[prefix.index(markers["suf"]) :][: len(after)] != after:
                raise ValueError("the prompt's ids have a suffix already")
            return prefix
        start = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
        before = self._encode(prefix, special) if isinstance(prefix, str) else prefix
        before = before[len(start) :] if before[: len(start)] == start else before
        if files and "sep" in markers:
            start += self._repository(files)
        elif files:
            before = self._encode("".join(f"{name}\n{text}\n\n" for name, text in files)) + before
        return start + (after + before if is_suffix_first else [markers["pre"], *before, *after])

    def _repository(self, files: Files) -> list[int]:
        """The other files, and then the name of the one with the gap."""
        parts = [("rep", f"{REPOSITORY}\n")] if "rep" in self._markers else []
        parts += [("sep", f"{name}\n{text}") for name, text in [*files, (FILE, "")]]
        return [t for role, text in parts for t in (self._markers[role], *self._continuation(text))]

    def _encode(self, text: str, special: bool = False) -> list[int]:
        codec, text = self._tokenizer.codec, checked_text(text)
        return codec.encode(text, True) if special else codec.encode_parts([text], self._guarded)

    def _continuation(self, text: str, special: bool = False) -> list[int]:
        """As `Codec.encode_continuation`: with no space that it does not have."""
        if not self._tokenizer.codec.adds_space:
            return self._encode(text, special)
        return self._encode("\n" + checked_text(text), special)[len(self._encode("\n")) :]
