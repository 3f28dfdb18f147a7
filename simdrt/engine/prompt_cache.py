"""The prompt cache: the whole pages of long prompts, kept on disk for any later process.

An entry is one page of one kind, or the recurrent state where a page ends. It is named by a hash
of all the tokens up to there, so prompts share what they start with, and there is no index to keep.
"""

import array
import contextlib
import functools
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from simdrt.background import ahead_of_need
from simdrt.engine import prompt_folder
from simdrt.engine.engine import Engine
from simdrt.engine.kv_cache import CachePage, KVCache, Part
from simdrt.engine.pictures import tiles_in
from simdrt.engine.prompt_folder import PageEntry
from simdrt.errors import OUT_OF_MEMORY, SimdrtError
from simdrt.kernels.rows import PAGE
from simdrt.runtime.cache import limit_bytes

logger = logging.getLogger(__name__)

MIN_TOKENS = 4 * PAGE  # a shorter prompt is one pass

# Pages that wait to be written are outside any budget, so a slow disk must not pile them up.
MAX_WAITING_BYTES = 10**9

# A page is of no use without those before it, so it counts as older than they are, and goes first.
SECONDS_A_PAGE = 1e-5


class Unwritten(NamedTuple):
    entry: PageEntry
    page: CachePage  # which no other sequence gets while it is held here
    n_changes: int  # the page's, when it held what the entry should

    def write(self) -> None:
        self.entry.write_from(self.page.memory, lambda: self.page.n_changes == self.n_changes)


class PromptCache:
    """One model's, in a folder that other models and processes may share."""

    def __init__(self, engine: Engine, folder: Path, name: object, version: object) -> None:
        """These two are all that decides the bits. A new `version` takes the old one's places."""
        self._engine, self._name, self._version = engine, name, version
        self._folder, self._writer = folder, Writer(folder)
        self._saving = threading.Lock()  # threads may share the model, and hold its team's

    def restore(self, cache: KVCache, tokens: list[int], salt: str | None) -> None:
        """Takes a cache that holds the start of these tokens as far on as the entries go."""
        if len(tokens) < MIN_TOKENS:
            return
        layout, lock, since = self._engine.layout, self._engine.team.lock, len(cache.tokens)
        entry_of, read = self._entries(tokens, salt), dict[Part, CachePage]()
        is_there = functools.cache(lambda part: entry_of(part).is_there())

        def load(part: Part) -> bool:
            with lock:
                page = cache.blank_page(part)
            if is_whole := entry_of(part).read_into(page.memory):
                read[part] = page
            else:
                is_there.cache_clear()
            return is_whole

        with contextlib.suppress(*OUT_OF_MEMORY):  # reading the prompt will say so, if it must
            for position in range(len(tokens) - len(tokens) % PAGE, since, -PAGE):
                if not all(map(is_there, layout.parts(position, since))):
                    continue
                parts = sorted(layout.parts(position, since))
                if all(part in read or load(part) for part in parts):
                    _touch(map(entry_of, parts))
                    with lock:
                        return cache.skip_to(tokens[:position], {p: read[p] for p in parts})

    def mark(self, cache: KVCache, n_prompt: int) -> None:
        """Windows and states can be saved only where they were kept, and nothing says where a
        later prompt will part from this one. With marks 0, 1, 2, 4... pages before its end, that
        reads again about as much as it replaces, at most."""
        last = (n_prompt - 1) // PAGE
        distances = 0, *(2**power for power in range(last.bit_length()))
        positions = {(last - distance) * PAGE for distance in distances}
        cache.marks = {at for at in positions if at >= MIN_TOKENS and at > len(cache.tokens)}

    def save(self, cache: KVCache, n_prompt: int, salt: str | None) -> None:
        """What it has read of its prompt. This only hands the pages to a thread."""
        end = min(len(cache.tokens), n_prompt - 1) // PAGE * PAGE
        positions, cache.marks = {end, *(at for at in cache.marks if at < end)}, set()
        if end >= MIN_TOKENS:
            pages = {part: page for at in positions for part, page in cache.pages_at(at).items()}
            entry_of = self._entries(cache.tokens[:end], salt)
            with self._saving:
                self._writer.add([(entry_of(part), pages[part]) for part in sorted(pages)])

    def wait(self) -> None:
        """Until all that was saved has been written."""
        self._writer.wait()

    def _entries(self, tokens: list[int], salt: str | None) -> Callable[[Part], PageEntry]:
        """The hash is a strong one, since a server's clients choose the tokens."""
        chain, names = hashlib.sha256(ascii((self._name, salt)).encode()), []
        for start in range(0, len(tokens) - PAGE + 1, PAGE):
            chain.update(array.array("q", page := tokens[start : start + PAGE]))
            for place, tile in tiles_in(page).items():
                chain.update(b"%d %b" % (place, tile.digest))
            names.append(chain.hexdigest())

        @functools.cache
        def entry_of(part: Part) -> PageEntry:
            name, pool = (names[part.page], part.kind), self._engine.layout.pools[part.kind]
            return PageEntry(self._folder, name, self._version, pool.page_bytes)

        return entry_of


class Writer:
    """Writes prompts in turn, each in a thread that holds its pages but not its model."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._limit = folder, limit_bytes(prompt_folder.LIMIT_VARIABLE)
        self._threads: dict[threading.Thread, int] = {}  # with their bytes, the oldest first
        self._has_warned = False

    def add(self, pages: list[tuple[PageEntry, CachePage]]) -> None:
        """In the prompt's order. Of one that is over the limit, the start is kept."""
        earlier = {thread: n for thread, n in self._threads.items() if thread.is_alive()}
        if sum([*earlier.values()][1:]) > MAX_WAITING_BYTES:
            return
        fitting, n_bytes = list[Unwritten](), 0
        for entry, page in pages:
            if (n_bytes := n_bytes + entry.file_bytes) <= self._limit:
                fitting.append(Unwritten(entry, page, page.n_changes))
        with contextlib.suppress(RuntimeError):  # the system allows no more threads
            thread = ahead_of_need(functools.partial(self._run, fitting, [*earlier]))
            self._threads = earlier | {thread: n_bytes}

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _run(self, pages: list[Unwritten], earlier: list[threading.Thread]) -> None:
        for thread in earlier:
            thread.join()
        try:
            self._write(pages)
        except (OSError, SimdrtError) as error:
            if not self._has_warned:
                reason = getattr(error.__cause__ or error, "strerror", None) or error
                logger.warning("a prompt was not kept in %s: %s", self._folder, reason)
            self._has_warned = True

    def _write(self, pages: list[Unwritten]) -> None:
        prompt_folder.claim(self._folder)  # it may have been deleted, or replaced
        entries = [each.entry for each in pages]
        pages[:] = [each for each in reversed(pages) if not each.entry.is_there()]
        _touch(entries)  # so that none of them has to make room
        if not pages:
            return
        prompt_folder.make_room(self._folder, self._limit, sum(p.entry.file_bytes for p in pages))
        try:
            while pages:  # each is freed once it is written
                pages.pop().write()
        finally:
            _touch(entries)
        prompt_folder.make_room(self._folder, self._limit)  # another process may have added some
        self._has_warned = False


def _touch(entries: Iterable[PageEntry]) -> None:
    now = time.time()
    for place, entry in enumerate(entries):
        entry.touch(now - place * SECONDS_A_PAGE)
