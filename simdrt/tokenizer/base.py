"""A tokenizer is a codec and a model's conventions. Decoding is the same for every codec."""

import codecs
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simdrt.errors import SimdrtError
from simdrt.tokenizer.codec import TEXT, Codec, Wrapping, checked_ids, checked_text
from simdrt.tokenizer.vocabulary import Conventions

logger = logging.getLogger(__name__)

MAX_UTF8_BYTES = 4

# The templates that a vocabulary gives away: the markers of each, of which the last ends a turn.
TELLING_MARKERS = {
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "phi3": ("<|user|>", "<|assistant|>", "<|end|>"),
    "mistral-v7-tekken": ("[SYSTEM_PROMPT]", "[INST]", "[/INST]", "</s>"),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Tokenizer(Conventions):
    """Encodes and decodes text. Get one from `model.tokenizer` or `simdrt.load_tokenizer`.

    It never changes. `dataclasses.replace` gives one with other conventions, on the same codec.
    """

    codec: Codec
    n_rows: int = 0  # of a model's embedding, which may be padded past the vocabulary
    has_bos_rule: bool = True  # its files say whether a text starts with BOS

    @property
    def vocab_size(self) -> int:
        return self.codec.vocab_size

    @property
    def path(self) -> Path:
        return self.codec.path

    def encode(self, text: str, *, bos: bool | None = None, special: bool = False) -> list[int]:
        """`bos=None` follows the model's rule. Control markers stay text unless `special`."""
        ids = self.codec.encode(checked_text(text), special)
        if bos is None:
            bos = self.adds_bos and ids[:1] != [self.bos_id]
        if not bos:
            return ids
        if self.bos_id is None:
            raise ValueError("this vocabulary has no BOS token")
        return [self.bos_id, *ids]

    def decode(self, token_ids: Iterable[int], *, special: bool = False) -> str:
        """Control tokens are left out unless `special`. Broken UTF-8 becomes U+FFFD."""
        decoder = StreamDecoder(self, special)
        ids = checked_ids(token_ids, max(self.vocab_size, self.n_rows))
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
        from simdrt.tokenizer.chat_template import Escaper  # imports Jinja

        is_list = isinstance(messages, list | tuple)
        if not is_list or not all(isinstance(m, Mapping) for m in messages):
            raise TypeError("messages must be a list of dicts")
        texts = [m.get(key) for m in messages for key in ("role", "content")]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise ValueError(
                "there must be messages, each with a text for its role and its content"
            )
        chat = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        variables = {"tools": None, "documents": None, **(template_vars or {}), **chat}
        template = self.template(has_tools=variables["tools"] is not None)
        escaper = Escaper(self.codec, self.named_tokens, template, variables)
        return escaper.encode(escaper.render(escaper.hide(variables)))

    def wrapping(self, n_texts: int) -> Wrapping:
        """An encoder's. RoBERTa's kind has two markers between a pair, and BERT's one."""
        start, end = self.bos_id if self.adds_bos else None, self.closing_id
        again = end if end is not None and self.codec.spelling(end) == "</s>" else None
        usual = [(start, TEXT, end), (again, TEXT, end)][:n_texts]
        return self.codec.wrapping(n_texts) or Wrapping.of(*usual)

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """As a template knows them."""
        return self.special_tokens or self.bos_and_eos

    @property
    def bos_and_eos(self) -> dict[str, str]:
        ids = {"bos_token": self.bos_id, "eos_token": next(iter(self.end_ids), None)}
        return {name: self.codec.spelling(t) for name, t in ids.items() if t is not None}

    @property
    def guessed_template(self) -> str | None:
        """The name of a likely one, if it has no template of its own."""
        if self.chat_template or self.other_templates:
            return None
        tags = self.codec.tags.keys()
        return next((name for name, marks in TELLING_MARKERS.items() if tags >= {*marks}), None)

    @property
    def turn_ends(self) -> set[int]:
        """Of a template that it only names or gives away, and so may not list as an end token."""
        markers = TELLING_MARKERS.get(self.guessed_template or self.chat_template or "", ())
        return {self.codec.tags[end] for end in markers[-1:] if end in self.codec.tags}

    def template(self, has_tools: bool = False, has_pictures: bool = False) -> str:
        """A file may hold a template's name in place of its text, or several templates, or none."""
        from simdrt.tokenizer.chat_template import named_or_own  # imports Jinja

        others = self.other_templates
        names = ["pictures"] * has_pictures + ["tool_use"] * has_tools
        own = next(filter(None, map(others.get, names)), self.chat_template)
        if name := self.guessed_template:
            guess = f"{self.path} has no chat template, so its tokens choose {name}"
            say_once(f"{guess}; --chat-template gives another")
        elif not own and others:
            raise SimdrtError(
                f"none of the model's chat templates ({', '.join(others)}) is the default; "
                "give one with --chat-template"
            )
        return named_or_own(own or name or "llama2")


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
        self._codec, self._bos_id = tokenizer.codec, tokenizer.bos_id
        self._is_at_start = is_at_start
        self._hidden = frozenset() if special else tokenizer.codec.control_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in after[-MAX_UTF8_BYTES:]:
            self.add(token)
            self._is_at_start = token == tokenizer.bos_id

    def add(self, token: int) -> str:
        codec, was_at_start, is_bos = self._codec, self._is_at_start, token == self._bos_id
        # A model's embedding may be padded past the vocabulary.
        if token in self._hidden or token >= codec.vocab_size:
            self._is_at_start = was_at_start or is_bos
            return ""
        self._is_at_start, piece = is_bos, codec.piece(token)
        if was_at_start and codec.adds_space:
            piece = piece.removeprefix(b" ")
        return self._utf8.decode(piece)

    def hidden_spelling(self, token: int) -> str:
        """Of a token that `add` leaves out."""
        return self._codec.spelling(token) if token in self._hidden else ""

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


@functools.cache
def say_once(message: str, level: int = logging.WARNING) -> None:
    """A command may open a tokenizer, or make a prompt, many times."""
    logger.log(level, "%s", message)
