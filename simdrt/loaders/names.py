"""From what a user calls a model to a path on this machine."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from simdrt.errors import SimdrtError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HUB_GGUF = re.compile(rf"({HUB_NAME.pattern})/(.+\.gguf)", re.ASCII)
FILE_SUFFIXES = (".bin", ".gguf", ".json", ".pt", ".safetensors")  # these are never a hub name


def spelled(what: str, name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{what} must be a name or a path, not a {type(name).__name__}")
    return os.fspath(name)


def locate(
    name: str | os.PathLike[str],
    progress: bool,
    *,
    with_weights: bool = True,
    check: Callable[[Path], object] | None = None,
) -> Path:
    """`check` sees the folder with a hub model's `config.json` before its weights download."""
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))
    if text and path.exists():
        return path.absolute()
    from simdrt.loaders import catalogue, downloads

    names = catalogue.models() if with_weights else {}
    if entry := names.get(text.removesuffix(".bin")):
        return entry.fetch(progress)
    could_be_on_hub = isinstance(name, str) and not path.parent.is_dir()
    if isinstance(name, str) and HUB_NAME.fullmatch(text) and not text.endswith(FILE_SUFFIXES):
        return downloads.hub_model(text, progress, with_weights=with_weights, check=check)
    if could_be_on_hub and (match := HUB_GGUF.fullmatch(text)):
        return downloads.hub_gguf(match[1], match[2], progress)
    in_catalogue = f", a name in the catalogue ({', '.join(names)})" if names else ""
    raise SimdrtError(
        f"{text!r} is not a file, a folder{in_catalogue} or a Hugging Face owner/repo"
    )
