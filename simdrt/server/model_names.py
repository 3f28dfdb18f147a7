"""The served models' names, and whether a request's `model` means the one on its route."""

import time
from collections.abc import Iterable, Mapping

from simdrt.server.fields import Fields
from simdrt.server.wire import ApiError, Json

UNNAMED = "", "any", "default"


class ModelNames:
    def __init__(self, ids: Iterable[str], paths: Mapping[str, str]) -> None:
        """`paths` has the ids of models that were given by a path. Clients may send that too."""
        card = {"object": "model", "created": int(time.time()), "owned_by": "simdrt"}
        self.cards = {each: {"id": each, **card} for each in ids}
        self._ids = {each: each for each in self.cards} | dict(paths)

    def card(self, name: str) -> Json:
        if name not in self.cards:
            raise self._not_found("there is no such model")
        return self.cards[name]

    def checked(self, fields: Fields, model_id: str) -> Fields:
        """Clients send names such as gpt-4o by default. A repository or a file is meant."""
        if not isinstance(name := fields.take("model", ""), str):
            raise ApiError(400, "model must be a text", param="model")
        name = name.lower()  # as Hugging Face and Windows ignore case
        named = {each for known, each in self._ids.items() if known.lower() == name}
        is_other = named or "/" in name or ".gguf" in name
        if is_other and model_id not in named and name not in UNNAMED:
            raise self._not_found(f"this route's model is {model_id}")
        return fields

    def _not_found(self, cause: str) -> ApiError:
        message = f"{cause}; this server has only {', '.join(self.cards)}"
        return ApiError(404, message, param="model", code="model_not_found")
