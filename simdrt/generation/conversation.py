"""A chat: its messages, and a KV cache that lasts from turn to turn."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.options import DEFAULT_MAX_TOKENS, Options

logger = logging.getLogger(__name__)


class Conversation:
    def __init__(self, model: LoadedModel, options: Options, system: str | None = None) -> None:
        self._model, self._options, self._cache = model, options, model.engine.new_cache()
        self._system = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        self._n_answers = 0

    def answer(self, message: str) -> Iterator[str]:
        """The answer, in pieces. However it ends, what was said stays in the conversation."""
        model, question = self._model, {"role": "user", "content": message}
        prompt_ids = self._fitting_prompt(question)
        # Each answer has an RNG of its own, and the seed still decides the whole conversation.
        options = replace(self._options, seed=self._options.seed + self._n_answers)
        self._n_answers += 1
        self.last = model.generation(prompt_ids, options)
        said = {"role": "assistant", "content": ""}
        self.turns += [question, said]
        for piece in model.pieces(self.last, self._cache):
            said["content"] += piece.text
            yield piece.text

    def _fitting_prompt(self, question: dict[str, str]) -> list[int]:
        """Drops the oldest turns until there is room for an answer."""
        model, context = self._model, self._model.config.context_length
        model.short_text(question["content"])
        room = min(self._options.max_tokens or DEFAULT_MAX_TOKENS, context // 4)
        for n_dropped in range(0, len(self.turns) + 1, 2):
            ids = model.tokenizer.apply_chat_template(
                [*self._system, *self.turns[n_dropped:], question]
            )
            if len(ids) + room <= context:
                break
        ids = model.prompt_ids(ids)  # a question that is too long alone costs no turns
        if n_dropped:
            del self.turns[:n_dropped]
            logger.warning("the context is full, so the oldest turns leave: %d", n_dropped // 2)
        return ids
