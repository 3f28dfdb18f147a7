"""Downloads. What is already on disk is used as it is, without asking the network."""

import contextlib
import glob
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from simdrt.errors import SimdrtError
from simdrt.files import read_json_object
from simdrt.files.gguf import part_names
from simdrt.files.safetensors import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SHARD_INDEX, weight_files
from simdrt.hub import cache
from simdrt.progress import bar_class, progress_bar

logger = logging.getLogger(__name__)

TEMPLATE = "chat_template.jinja"
GENERATION_FILES = "generation_config.json", TEMPLATE  # a model runs without them, but differently
SETTINGS_FILES = (
    *("config.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *(*GENERATION_FILES, "chat_template.json", "additional_chat_templates/tool_use.jinja"),
)
OLDER_VOCABULARIES = "tokenizer.model", "vocab.txt", "vocab.json", "merges.txt"
WHOLE_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.txt"  # in one file
TIMEOUT_SECONDS = 30
PROBE_SECONDS = 3  # a model that could already run waits for this
READ_BYTES = 2**16
PARTIAL, NOT_FOUND, PAST_THE_END, REFUSED = 206, 404, 416, (401, 403)

_prohibitions: list[None] = []  # one for each open `forbidden` block, in any thread


class ForbiddenError(SimdrtError):
    def __init__(self, what: str, model: str = "MODEL") -> None:
        super().__init__(f"{what} is not downloaded; run `simdrt pull {model}`")


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """Meanwhile no thread asks the network for anything. What is whole on disk still opens."""
    _prohibitions.append(None)
    try:
        yield
    finally:
        _prohibitions.pop()


class Repository:
    """Its files all come from one commit: the cache's, or else the hub's latest."""

    def __init__(self, repo: str, revision: str | None, progress: bool) -> None:
        self._repo, self._revision, self._progress = repo, revision, progress
        self._name = f"{repo}@{revision}" if revision else repo
        self._folder, self._files = cache.snapshot_of(repo, revision), list[str]()

    def model(
        self,
        with_weights: bool = True,
        check: Callable[[Path], object] | None = None,
        extras: Callable[[Path], Iterable[str]] = lambda folder: (),
    ) -> Path:
        """A folder with the files that simdrt reads. The arguments are `locate`'s."""
        alone = () if with_weights else ("tokenizer.json", "tokenizer.model")
        folder = self._open("config.json", *alone)
        for name in extras(folder):
            self._fetch([name])

        def weights() -> list[str]:
            return [path.name for path in weight_files(folder)] if with_weights else []

        if self._lacks_tokenizer() or not all(cache.has(folder, name) for name in weights()):
            if check:
                check(folder)  # refuse another architecture now, not after gigabytes
            self._fetch_small_files([SHARD_INDEX] * with_weights)
            self._download(weights())
        else:  # only an encoder has extras, and it generates nothing
            self._top_up(generates=not any(extras(folder)))
        if with_weights and ADAPTER_CONFIG in cache.listing(folder):
            self._fetch([ADAPTER_CONFIG])
        if with_weights and cache.has(folder, ADAPTER_CONFIG):
            self._download(cache.lacking(folder, [ADAPTER_WEIGHTS]))
        return folder

    def adapter(self) -> Path:
        """The folder of a PEFT adapter."""
        if cache.has(self._open(ADAPTER_CONFIG), ADAPTER_WEIGHTS):
            self._top_up(generates=True)
        else:
            self._fetch_small_files()
            self._download([ADAPTER_WEIGHTS])
        return self._folder

    def gguf(self, name: str, peek: Callable[[list[str]], object] | None = None) -> Path:
        """It gets the other parts too, if it is split. `peek` is first given the URLs of all."""
        parts, revision = part_names(name), self._revision
        if all(cache.has(self._folder, part) for part in parts):
            return self._folder / parts[0]
        from huggingface_hub import hf_hub_url

        with explained(f"{name} of {self._name} from Hugging Face (no such path here)"):
            if peek:
                peek([hf_hub_url(self._repo, part, revision=revision) for part in parts])
            paths = [hub_file(self._repo, p, self._progress, revision=revision) for p in parts]
        return paths[0]

    def names(self) -> list[str]:
        """Of all its files."""
        if listed := [*cache.listing(self._folder)]:
            return listed
        with explained(f"the list of files in {self._name} from Hugging Face"):
            return self._listed(self._revision, PROBE_SECONDS)

    def companions(self, choose: Callable[[list[str]], list[str]]) -> Path:
        """The folder, with the files that `choose` takes of the commit's: a vision tower's, say."""
        folder = self._folder
        if (listed := [*cache.listing(folder)]) or not choose(os.listdir(folder)):
            with explained(f"the vision tower of {self._repo} from Hugging Face"):
                listed = listed or self._listed(folder.name)
            self._download(choose(listed))
        return folder

    def tagged(self, tag: str) -> str:
        """The name of the one GGUF file with this tag."""
        files, name = cache.files_by_tag(cache.gguf_names(self._folder)), self._name
        if len(files.get(tag.upper(), [])) != 1:
            try:
                with explained(f"the list of files in {name} from Hugging Face"):
                    files = cache.files_by_tag(self._listed(self._revision))
            except SimdrtError:
                if not cache.with_tag(files, tag):
                    raise
        if len(found := cache.with_tag(files, tag)) == 1:
            return found[0]
        if found:
            advice = f"name one as {name}/FILE: {', '.join(found)}"
            raise SimdrtError(f"{name} has several files tagged {tag}; {advice}")
        others = f"its tags are {', '.join(files)}" if files else "it has no GGUF model at all"
        raise SimdrtError(f"{name} has no GGUF file tagged {tag}; {others}")

    def _open(self, *names: str) -> Path:
        """Settles on a commit that has one of these files."""
        if not any(cache.has(self._folder, name) for name in names):
            with explained(f"{self._name} from Hugging Face (no such path here)"):
                self._snapshot_download([self._first_listed(names, self._revision)], self._revision)
        return self._folder

    def _lacks_tokenizer(self) -> bool:
        has_whole = any(cache.has(self._folder, name) for name in WHOLE_VOCABULARIES)
        older = () if has_whole else OLDER_VOCABULARIES
        return any(cache.lacking(self._folder, ["tokenizer_config.json", "tokenizer.json", *older]))

    def _fetch_small_files(self, more: Iterable[str] = ()) -> None:
        """The vocabulary comes last, so that a tokenizer which was interrupted cannot load."""
        self._fetch([*SETTINGS_FILES, *more])
        self._fetch(["tokenizer.json"])
        if not cache.has(self._folder, "tokenizer.json"):
            self._fetch(OLDER_VOCABULARIES)

    def _top_up(self, generates: bool) -> None:
        """Another program may have cached only what it needed. Offline, the model runs as it is."""
        folder, usual = self._folder, GENERATION_FILES if generates else ()
        if not (names := cache.lacking(folder, SETTINGS_FILES if cache.listing(folder) else usual)):
            return
        if _prohibitions and not cache.listing(folder):  # nothing says that there are such files
            return
        try:
            with explained(f"the rest of {self._repo} from Hugging Face"):
                self._listed(folder.name, PROBE_SECONDS)
                self._fetch_small_files()
        except SimdrtError as error:
            settings = read_json_object(folder / "tokenizer_config.json", optional=True)
            if names := [n for n in names if n != TEMPLATE or "chat_template" not in settings]:
                logger.warning("%s; running without any %s that it has", error, " or ".join(names))

    def _fetch(self, names: Iterable[str]) -> None:
        """Those of some small files that the commit has."""
        if lacking := cache.lacking(self._folder, names):
            with explained(f"{lacking[0]} of {self._repo} from Hugging Face"):
                listed = self._listed(commit := self._folder.name)
                self._snapshot_download([name for name in lacking if name in listed], commit)

    def _download(self, names: Iterable[str]) -> None:
        """Large files, one by one: `snapshot_download` would make Ctrl-C wait for its threads."""
        for name in names:
            if not cache.has(self._folder, name):
                with explained(f"{name} of {self._repo} from Hugging Face"):
                    self._first_listed([name], commit := self._folder.name)
                    hub_file(self._repo, name, self._progress, revision=commit)

    def _snapshot_download(self, names: list[str], revision: str | None) -> None:
        """It also notes which files the commit has, so that no later start need ask."""
        from huggingface_hub import snapshot_download

        here = [name for name in self._files if cache.has(self._folder, name)]
        patterns = [*map(glob.escape, names or here)]  # it warns if nothing matches
        options: Any = {"cache_dir": cache.root(), "tqdm_class": bar_class(False)}
        found = snapshot_download(self._repo, revision=revision, allow_patterns=patterns, **options)
        self._folder = cache.snapshot_of(self._repo, Path(found).name)
        if not all(cache.has(self._folder, name) for name in names):
            raise ConnectionError("the hub stopped answering")  # it then gives what the cache has

    def _listed(self, revision: str | None, timeout: float = TIMEOUT_SECONDS) -> list[str]:
        """The first request. Unlike a download's it gives up in time, and its error says why."""
        if not self._files:
            from huggingface_hub import HfApi

            files = HfApi().model_info(self._repo, revision=revision, timeout=timeout).siblings
            self._files = [file.rfilename for file in files or ()]
        return self._files

    def _first_listed(self, names: Iterable[str], revision: str | None) -> str:
        files, name = self._listed(revision), self._name
        if found := next(filter(files.__contains__, names), None):
            return found
        if tags := cache.files_by_tag(files):
            advice = f"name one as {name}:TAG, with one of {', '.join(tags)}"
            raise SimdrtError(f"{name} holds GGUF files; {advice}")
        raise FileNotFoundError(f"it has no {' or '.join(names)}")


class RemoteFile:
    """A file of the hub's that downloads only as far as it is read. Use it inside `explained`."""

    def __init__(self, url: str) -> None:
        self._url, self._position = url, 0
        self.data, self.size = b"", sys.maxsize  # until the server says
        self._extend_to(READ_BYTES)

    def read(self, n_bytes: int) -> bytes:
        start, self._position = self._position, self._position + n_bytes
        if len(self.data) < (end := min(self._position, self.size)):
            self._extend_to(end)
        return self.data[start:end]

    def _extend_to(self, end: int) -> None:
        from huggingface_hub import get_session, utils

        asked = {"Range": f"bytes={len(self.data)}-{end - 1}", "Accept-Encoding": "identity"}
        headers = utils.build_hf_headers() | asked  # a redirection to another host drops the token
        options: Any = {"headers": headers, "follow_redirects": True, "timeout": TIMEOUT_SECONDS}
        with get_session().stream("GET", self._url, **options) as response:
            if response.status_code == PAST_THE_END:
                self.size = len(self.data)
                return
            response.raise_for_status()
            is_part = response.status_code == PARTIAL  # a mirror may send it all
            data, blocks = bytearray(self.data * is_part), response.iter_bytes(READ_BYTES)
            while len(data) < end and (block := next(blocks, b"")):
                data += block
            size = response.headers.get("Content-Range" if is_part else "Content-Length", "")
        self.data, size = bytes(data), size.rpartition("/")[2]
        self.size = int(size) if size.isdigit() else len(data) if len(data) < end else self.size


def hub_file(
    repo: str, name: str, progress: bool, *, revision: str | None = None, folder: str | None = None
) -> Path:
    from huggingface_hub import hf_hub_download

    bar = bar_class(progress)  # the library's own cannot be turned off for one call
    options: Any = {"revision": revision, "cache_dir": cache.root(), "local_dir": folder}
    return Path(hf_hub_download(repo, name, tqdm_class=bar, **options))


def url_file(url: str, path: Path, n_bytes: int, progress: bool) -> Path:
    """Reads at most one block past `n_bytes`."""
    from urllib.request import urlopen

    with (
        urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        progress_bar(path.name, n_bytes, shown=progress, in_bytes=True) as advance,
    ):
        while file.tell() <= n_bytes and (block := response.read(READ_BYTES)):
            advance(file.write(block))
    return path


@contextlib.contextmanager
def explained(what: str, by_hand: str = "") -> Iterator[None]:
    """Every request is made in this block, which turns its failure into one line.

    A public file needs no login, but a way `by_hand`.
    """
    if _prohibitions:
        raise ForbiddenError(what)
    try:
        yield
    except SimdrtError:
        raise
    except Exception as error:  # HTTP libraries share no base class
        status = _status(error)
        if status == NOT_FOUND:
            reason = "it was not found"
        elif status in REFUSED and by_hand:
            reason = f"the server refused it ({status})"
        elif status in REFUSED:
            reason = "it does not exist, or it is private or gated and needs `hf auth login`"
        else:
            reason = str(error.__cause__ or error).partition("\n")[0]
        reason = f"{reason.rstrip('.')}; {by_hand}" if by_hand else reason
        raise SimdrtError(f"cannot download {what}: {reason}") from error


def _status(error: BaseException | None) -> int | None:
    """Of the HTTP response behind an error, if there is one."""
    while error is not None and not hasattr(error, "response"):
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
