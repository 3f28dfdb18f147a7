"""Finds the model and the tokenizer that a user means."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from simdrt.errors import SimdrtError
from simdrt.loaders import hugging_face, llama2c, safetensors
from simdrt.loaders.files import read_start, reading
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.scored import ScoredTokenizer
from simdrt.transformer.tensors import Checkpoint

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
FILE_SUFFIXES = (".bin", ".gguf", ".json", ".pt", ".safetensors")  # these are never a hub name

# An embedding may be padded past its vocabulary, to a round size or for tokens yet to come.
MAX_PADDING, MAX_PADDING_SHARE = 64, 0.05


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    checkpoint: Checkpoint
    folder: Path | None = None  # of a Hugging Face model, which brings its own tokenizer

    def end_ids(self) -> frozenset[int]:
        return hugging_face.end_ids(self.folder) if self.folder else frozenset()


def open_model(name: str | os.PathLike[str], progress: bool) -> Source:
    """Reads headers only. A file is recognised by its content, not its name."""
    with reading(os.fspath(name)):
        path = _locate(name, progress)
        if path.is_dir() or safetensors.is_safetensors(path):
            folder, weights = (path, None) if path.is_dir() else (path.parent, path)
            return Source(
                path, "Hugging Face", hugging_face.open_checkpoint(folder, weights), folder
            )
        return Source(path, "llama2.c", llama2c.open_checkpoint(path))


def _locate(name: str | os.PathLike[str], progress: bool, *, with_weights: bool = True) -> Path:
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))
    if text and path.exists():
        return path.absolute()
    from simdrt.loaders import catalogue, downloads

    names = catalogue.models() if with_weights else {}
    if entry := names.get(text.removesuffix(".bin")):
        return entry.fetch(progress)
    if isinstance(name, str) and HUB_NAME.fullmatch(text) and not text.endswith(FILE_SUFFIXES):
        return downloads.hub_model(text, progress, with_weights=with_weights)
    in_catalogue = f", a name in the catalogue ({', '.join(names)})" if names else ""
    raise SimdrtError(
        f"{text!r} is not a file, a folder{in_catalogue} or a Hugging Face owner/repo"
    )


def open_tokenizer(name: str | os.PathLike[str], progress: bool) -> Tokenizer:
    """From a tokenizer file of either kind, a folder with a `tokenizer.json`, or a hub name."""
    with reading(os.fspath(name)):
        path = _locate(name, progress, with_weights=False)
        if path.is_dir():
            if not (path / "tokenizer.json").exists():
                raise SimdrtError(f"{path} has no tokenizer.json; name a tokenizer file with -z")
            path /= "tokenizer.json"
        start = read_start(path, 4)  # a tokenizer.bin starts with a small number
        is_json = b"{" in start and b"\0" not in start
        return (hugging_face if is_json or path.suffix == ".json" else llama2c).open_tokenizer(path)


def tokenizer_for(source: Source, name: str | os.PathLike[str] | None, progress: bool) -> Tokenizer:
    vocab_size = source.checkpoint.config.vocab_size
    name = source.folder if name is None else name
    if name is None:
        tokenizer = _search(source.path.parent, vocab_size, progress)
        logger.info("using the tokenizer %s", tokenizer._path)
    else:
        tokenizer = open_tokenizer(name, progress)
    if not _fits(tokenizer, vocab_size):
        raise SimdrtError(
            f"wrong tokenizer: {tokenizer._path} has {tokenizer.vocab_size} tokens, "
            f"and the model has {vocab_size}"
        )
    return tokenizer


def _fits(tokenizer: Tokenizer, vocab_size: int) -> bool:
    return (
        0 <= vocab_size - tokenizer.vocab_size <= max(MAX_PADDING, MAX_PADDING_SHARE * vocab_size)
    )


def _search(model_folder: Path, vocab_size: int, progress: bool) -> Tokenizer:
    """Looks beside the model, then in the working folder, then in the catalogue."""
    for folder in model_folder, Path():
        found = _tokenizers_in(folder, vocab_size)
        if any(not tokenizer._same_as(found[0]) for tokenizer in found[1:]):
            names = " and ".join(str(tokenizer._path) for tokenizer in found)
            raise SimdrtError(f"{names} fit the model, and differ; choose one with -z")
        if found:
            return found[0]
    from simdrt.loaders import catalogue

    if entry := catalogue.tokenizers().get(vocab_size):
        return llama2c.open_tokenizer(entry.fetch(progress))
    raise SimdrtError(
        f"found no tokenizer of {vocab_size} tokens beside the model; name one with -z"
    )


def _tokenizers_in(folder: Path, vocab_size: int) -> list[ScoredTokenizer]:
    """The `.bin` files there that are tokenizers for this vocabulary, whatever their names."""
    found = []
    for path in sorted(folder.glob("*.bin")):
        try:
            # The size rules out most files unread: a token takes 9 bytes or more, and seldom 20.
            if 8 * vocab_size < path.stat().st_size < 40 * vocab_size:
                found.append(llama2c.open_tokenizer(path))
        except (SimdrtError, OSError) as error:
            if path.name.startswith("tok"):
                logger.warning("passing over a tokenizer: %s", error)
    exact = [tokenizer for tokenizer in found if tokenizer.vocab_size == vocab_size]
    return exact or [tokenizer for tokenizer in found if _fits(tokenizer, vocab_size)]
