"""From what a user calls a model to a path on this machine."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from simdrt.errors import SimdrtError
from simdrt.files import spelled
from simdrt.spelling import did_you_mean

FILE_SUFFIXES = (".bin", ".gguf", ".json", ".pt", ".safetensors", "/tokenizer.model")  # not repos
MAX_NEIGHBOURS = 1000  # to compare with a mistyped path, so that the refusal stays quick
HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)

_WORD = r"\w[\w.-]*"
_REPO, _TAG, _FILE = rf"(?P<repo>{_WORD}/{_WORD})", rf"(?P<tag>{_WORD})", r"(?P<file>.+\.gguf)"
_REVISION = rf"(?P<revision>{_WORD}(?:/{_WORD})*)"
_SHORT_REVISION = rf"(?P<revision>refs/pr/\d+|{_WORD})"  # a path may follow it
URL_FORMS = (
    rf"{_REPO}/tree/{_SHORT_REVISION}",
    rf"{_REPO}/(?:blob|resolve)/{_SHORT_REVISION}/{_FILE}",
)
FORMS = (
    rf"{_REPO}(?:@{_SHORT_REVISION})?/{_FILE}",
    rf"{_REPO}/{_FILE}@{_REVISION}",
    rf"{_REPO}(?:@{_REVISION})?(?::{_TAG})?",
    rf"{_REPO}:{_TAG}@{_REVISION}",
)


class HubName(NamedTuple):
    repo: str
    revision: str | None = None
    tag: str | None = None  # of a GGUF file, such as Q4_K_M
    file: str | None = None


def hub_name(name: str | os.PathLike[str]) -> HubName | None:
    """None for what is more likely a mistyped path."""
    if not isinstance(name, str):
        return None
    if host := HOST.match(name):
        address = re.split("[?#]", name[host.end() :])[0]
        return _parsed(unquote(address).rstrip("/"), URL_FORMS + FORMS)
    found = _parsed(name, FORMS)
    if found and found.file:
        return None if Path(name).parent.is_dir() else found
    return None if found == HubName(name) and name.endswith(FILE_SUFFIXES) else found


def _parsed(text: str, forms: tuple[str, ...]) -> HubName | None:
    matches = (re.fullmatch(form, text, re.ASCII) for form in forms)
    return next((HubName(**match.groupdict()) for match in matches if match), None)


def locate(
    name: str | os.PathLike[str],
    progress: bool,
    *,
    with_weights: bool = True,
    check: Callable[[Path], object] | None = None,
    peek: Callable[[list[str]], object] | None = None,
    extras: Callable[[Path], Iterable[str]] = lambda folder: (),
) -> Path:
    """Before a hub model's weights download, `check` sees the folder with its `config.json`, or
    `peek` the URLs of its GGUF files. `extras` names more files for that folder."""
    text = os.fspath(name)
    if path := existing(text):
        return path
    from simdrt.hub import catalogue, downloads

    hub = hub_name(name)
    names = catalogue.models() if with_weights and not hub else {}
    if entry := names.get(text.removesuffix(".bin")):
        with _advising(text):
            return entry.fetch(progress)
    if hub:
        repository = downloads.Repository(hub.repo, hub.revision, progress)
        with _advising(text, "" if with_weights else "MODEL -z "), suggesting(text):
            if file := repository.tagged(hub.tag) if hub.tag else hub.file:
                return repository.gguf(file, peek)
            return repository.model(with_weights, check, extras)
    in_catalogue = f", a name in the catalogue ({', '.join(names)})" if names else ""
    raise SimdrtError(
        f"{text!r} is not a file, a folder{in_catalogue} or a Hugging Face owner/repo"
        + guess(text, names)
    )


def companions(name: str, choose: Callable[[list[str]], list[str]], progress: bool) -> Path | None:
    """As `Repository.companions`, for a model that is here. None unless it is the hub's."""
    if existing(name) or not (hub := hub_name(name)):
        return None
    from simdrt.hub import downloads

    with _advising(name):
        return downloads.Repository(hub.repo, hub.revision, progress).companions(choose)


def locate_adapter(name: str | os.PathLike[str], progress: bool) -> Path:
    """A path as it is given, a PEFT adapter's folder from the hub, or a GGUF file from there."""
    text = spelled("an adapter", name)
    if path := existing(text):
        return path
    from simdrt.hub import downloads

    if hub := hub_name(name):
        repository = downloads.Repository(hub.repo, hub.revision, progress)
        with _advising(text, "MODEL --lora "):
            file = repository.tagged(hub.tag) if hub.tag else hub.file
            return repository.gguf(file) if file else repository.adapter()
    raise SimdrtError(
        f"the adapter {text!r} is not a file, a folder or a Hugging Face owner/repo"
        + did_you_mean(text, _neighbours(text))
    )


@contextlib.contextmanager
def _advising(text: str, flag: str = "") -> Iterator[None]:
    """Where downloads are forbidden, the advice has the name as it was given."""
    from simdrt.hub.downloads import ForbiddenError

    try:
        yield
    except ForbiddenError as error:
        raise ForbiddenError(text, flag + text) from error


@contextlib.contextmanager
def suggesting(text: str) -> Iterator[None]:
    """A name that the hub does not give may be a mistyped one, or a mistyped path."""
    try:
        yield
    except SimdrtError as error:
        if str(error).startswith("cannot download") and (advice := guess(text)):
            raise SimdrtError(str(error).removesuffix(".") + advice) from error
        raise


def guess(text: str, catalogue_names: Iterable[str] = ()) -> str:
    from simdrt.hub.cache import hub_paths

    cached = [name for name in hub_paths() if hub_name(name)]
    names = [*catalogue_names, *cached, *_neighbours(text)]
    return "" if text in cached else did_you_mean(text, names)


def _neighbours(text: str) -> list[str]:
    """The folders and model files beside a path, spelled as it is."""
    folder = os.path.dirname(text)
    try:
        with os.scandir(os.path.expanduser(folder) or os.curdir) as entries:
            return [
                os.path.join(folder, entry.name)
                for entry in itertools.islice(entries, MAX_NEIGHBOURS)
                if entry.is_dir() or f"/{entry.name}".endswith(FILE_SUFFIXES)
            ]
    except (OSError, ValueError):
        return []


def existing(text: str) -> Path | None:
    path = Path(os.path.expanduser(text))
    return path.absolute() if text and path.exists() else None
