"""A chat: its messages, and a KV cache that lasts from turn to turn."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from simdrt.generation.chat.dialect import Message
from simdrt.generation.chat.messages import checked_messages
from simdrt.generation.chat.turn import Turn
from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.options import DEFAULT_MAX_TOKENS, Options
from simdrt.generation.results import Piece

logger = logging.getLogger(__name__)


class Conversation:
    def __init__(
        self, model: LoadedModel, options: Options, system: str | None = None, **settings: Any
    ) -> None:
        """The `settings` are `Turn`'s."""
        self._model, self._options, self._cache = model, options, model.engine.new_cache()
        self.system, self._settings = system, settings
        self.turns: list[Message] = []
        self._n_answers = 0

    @property
    def messages(self) -> list[Message]:
        return self._opening() + self.turns

    def replace_messages(self, given: Any) -> None:
        checked = [] if given == [] else checked_messages(given)
        self.system, self.turns = None, given
        if checked and checked[0]["role"] == "system":
            self.system, self.turns = checked[0]["content"], given[1:]

    def answer(self, message: str) -> Iterator[Piece]:
        """However it ends, what was said stays in the conversation."""
        question = {"role": "user", "content": message}
        # Each answer has an RNG of its own, and the seed still decides the whole conversation.
        options = replace(self._options, seed=self._options.seed + self._n_answers)
        self.last = self._fitting_turn(question).generation(options)
        self._n_answers += 1
        said = {"role": "assistant", "content": ""}
        self.turns += [question, said]
        for piece in self._model.pieces(self.last, self._cache):
            said["content"] += piece.text
            yield piece

    def _opening(self) -> list[Message]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def _fitting_turn(self, question: Message) -> Turn:
        """Drops the oldest turns until there is room for an answer."""
        model, context = self._model, self._model.config.context_length
        model.short_text(question["content"])
        room = min(self._options.max_tokens or DEFAULT_MAX_TOKENS, context // 4)
        turns = [*self.turns, question]
        starts = sorted({0, *(place for place, each in enumerate(turns) if each["role"] == "user")})
        for start in starts:
            turn = Turn(model, self._opening() + turns[start:], self._options, **self._settings)
            if len(turn.prompt_ids) + room <= context:
                break
        model.prompt_ids(turn.prompt_ids)  # a question that is too long alone costs no turns
        if start:
            del self.turns[:start]
            logger.warning(
                "the context is full, so the oldest turns leave: %d", starts.index(start)
            )
        return turn
