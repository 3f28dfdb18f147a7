"""The models that a server offers, in memory or not, and which one a request means."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from simdrt.errors import SimdrtError, is_lack_of_memory
from simdrt.generation.options import Given
from simdrt.model.encoder import Encoder, can_do
from simdrt.model.inventory import Downloaded
from simdrt.model.loading import LoadOptions, ModelSpec, resolve
from simdrt.model.model import Model
from simdrt.server.wire import ApiError, Json, api_error
from simdrt.server.worker import in_thread

logger = logging.getLogger(__name__)

GENERATE, EMBED, RERANK, CLASSIFY = "generate", "embed", "rerank", "classify"
FLAGS: dict[object, str] = {EMBED: "--embedder", RERANK: "--reranker", CLASSIFY: "a classifier as"}
UNNAMED = "", "any", "default"
LOOK_SECONDS = 2  # between looks for new downloads, which a client could otherwise keep going


@dataclass(eq=False)
class Served:
    """What its headers say, and how to load it. Its files are opened anew each time."""

    facts: Downloaded
    options: LoadOptions
    flags: Given = field(default_factory=dict)  # options for each request that does not give them
    id: str = ""
    description: Json | None = None  # for /api/show, which takes time to learn from its files

    def __post_init__(self) -> None:
        name = self.facts.name  # clients are not told where a file lies
        self.id = self.id or (
            os.path.basename(os.path.abspath(name)) if os.path.exists(name) else name
        )

    @property
    def task(self) -> str:
        return self.facts.task

    def can(self, task: str | None) -> bool:
        return task is None or can_do(self.task, task)

    @property
    def sees_pictures(self) -> bool:
        return self.facts.sees_pictures or bool(self.options.mmproj)

    def resolve(self) -> ModelSpec:
        return resolve(self.options, encodes=self.task != GENERATE)

    def load(self, spec: ModelSpec) -> Model | Encoder:
        if self.task != GENERATE:
            return Encoder(spec)
        (model := Model(spec)).load_draft(self.flags)
        return model

    @contextlib.contextmanager
    def failing_quietly(self) -> Iterator[None]:
        """Why it cannot be loaded may name a path, which is for the log and not for clients."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SimdrtError | ValueError | OSError | MemoryError):
                logger.error("%s cannot be loaded: %s", self.id, error)
            else:
                logger.exception("%s cannot be loaded", self.id)
            message = f"{self.id} cannot be loaded; the server's log says why"
            quiet = ApiError(500, message, param="model", code="model_not_loaded")
            raise api_error(error) if is_lack_of_memory(error) else quiet from None


class Models:
    """Those that were named, and then those that `find` gives: it sees `pull` and `rm`."""

    def __init__(
        self, named: Sequence[Served], find: Callable[[], list[Served]] | None = None
    ) -> None:
        self.named, self._find, self._found = named, find, list[Served]()
        self._last_look, self._looking = -math.inf, asyncio.Lock()
        for index, served in enumerate(named):  # two folders may each have a model.gguf
            taken, id, n = {m.id for m in named[:index] if m.task == served.task}, served.id, 1
            while served.id in taken:
                served.id = f"{id}-{(n := n + 1)}"

    @property
    def is_one(self) -> bool:
        return len(self.named) == 1 and not self._find

    async def all(self) -> list[Served]:
        async with self._looking:
            if self._find and time.monotonic() > self._last_look + LOOK_SECONDS:
                known = {each.facts: each for each in self._found}
                taken = {each.facts.path for each in self.named}
                found = [m for m in await in_thread(self._find) if m.facts.path not in taken]
                self._found = [known.get(each.facts, each) for each in found]
                self._last_look = time.monotonic()
        return [*self.named, *self._found]

    async def called(self, name: str) -> Served:
        """Of any task."""
        if named := _named(name, everything := await self.all()):
            return named[0]
        raise _not_found("there is no such model", everything)

    async def able_to(self, task: str | None) -> list[Served]:
        """Those that are made for it, or else any that was named and can do it too."""
        own = [each for each in await self.all() if task in (None, each.task)]
        return own or [each for each in self.named if each.can(task)]

    async def chosen(self, name: object, task: str | None) -> Served:
        """Clients send names such as gpt-4o by default, which can mean only an only model."""
        if not isinstance(name, str):
            raise ApiError(400, "model must be a text", param="model")
        known = [each for each in (*self.named, *self._found) if each.can(task)]
        if named := _named(name, known) or _named(name, able := await self.able_to(task)):
            return named[0]
        everything = await self.all()
        if not able:
            cause = f"no model here can {task}; start the server with {FLAGS.get(task, 'a')} MODEL"
            raise _not_found(cause, everything)
        if _named(name, everything):
            raise _not_found(f"that model cannot {task}, and {able[0].id} can", everything)
        means_a_file = "/" in name or ".gguf" in name.lower()
        if name.lower() in UNNAMED or (len(able) == 1 and not means_a_file):
            return able[0]
        raise _not_found("there is no such model", everything)


def _named(name: str, among: list[Served]) -> list[Served]:
    """Hugging Face and Windows ignore case, and Ollama's clients add a tag. Ids come first."""
    wanted = name.lower().removesuffix(":latest")
    exact = [each for each in among if name == each.id]
    return exact or [m for m in among if wanted in (m.id.lower(), m.facts.name.lower())]


def _not_found(cause: str, among: list[Served]) -> ApiError:
    message = f"{cause}; the models are {', '.join(each.id for each in among)}"
    return ApiError(404, message, param="model", code="model_not_found")
