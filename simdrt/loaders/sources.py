"""Finds the model and the tokenizer that a user means."""

import functools
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from simdrt.errors import SimdrtError
from simdrt.loaders import gguf, gguf_file, hugging_face, llama2c, safetensors
from simdrt.loaders.files import blaming, read_start, reading
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.scored import ScoredTokenizer
from simdrt.tokenizer.vocabulary import Vocabulary
from simdrt.transformer.tensors import Checkpoint

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HUB_GGUF = re.compile(rf"({HUB_NAME.pattern})/(.+\.gguf)", re.ASCII)
FILE_SUFFIXES = (".bin", ".gguf", ".json", ".pt", ".safetensors")  # these are never a hub name

# An embedding may be padded past its vocabulary, to a round size or for tokens yet to come.
MAX_PADDING, MAX_PADDING_SHARE = 64, 0.05


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    checkpoint: Checkpoint
    files: list[Path]  # that hold the weights
    own_tokenizer: Callable[[], Tokenizer] | None = None
    end_ids: frozenset[int] = frozenset()  # besides the tokenizer's
    chat_template: str | None = None  # for a tokenizer that has none


def open_model(name: str | os.PathLike[str], progress: bool) -> Source:
    """Reads headers only. A file is recognised by its content, not its name."""
    with reading(_spelled("model", name)):
        path = _locate(name, progress)
        if path.is_dir() or safetensors.is_safetensors(path):
            return _hugging_face_source(path)
        if _is_gguf(path):
            return _gguf_source(path)
        return Source(path, "llama2.c", llama2c.open_checkpoint(path), [path])


def _spelled(what: str, name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{what} must be a name or a path, not a {type(name).__name__}")
    return os.fspath(name)


def _hugging_face_source(path: Path) -> Source:
    """A folder, or a safetensors file in one: a shard stands for them all."""
    folder = path if path.is_dir() else path.parent
    files = hugging_face.weight_files(folder)
    files = files if path == folder or path in files else [path]
    checkpoint, end_ids = hugging_face.open_checkpoint(folder, files), hugging_face.end_ids(folder)
    return Source(
        path, "Hugging Face", checkpoint, files, lambda: open_tokenizer(folder, False), end_ids
    )


def _is_gguf(path: Path) -> bool:
    return read_start(path, len(gguf_file.MAGIC)) == gguf_file.MAGIC


def _gguf_source(path: Path) -> Source:
    with blaming(path):
        file = gguf_file.read_gguf(path)
        checkpoint, vocabulary = gguf.open_checkpoint(file), gguf.read_vocabulary(file)
    files, end_ids = (
        [*{entry.path for entry in file.entries.values()}],
        frozenset(vocabulary.end_ids),
    )
    own_tokenizer = functools.partial(_gguf_tokenizer, path, vocabulary)
    return Source(path, "GGUF", checkpoint, files, own_tokenizer, end_ids, vocabulary.chat_template)


def _gguf_tokenizer(path: Path, vocabulary: Vocabulary | None = None) -> Tokenizer:
    with blaming(path):
        return gguf.open_tokenizer(
            vocabulary or gguf.read_vocabulary(gguf_file.read_gguf(path)), path
        )


def _locate(name: str | os.PathLike[str], progress: bool, *, with_weights: bool = True) -> Path:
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
        return downloads.hub_model(text, progress, with_weights=with_weights)
    if could_be_on_hub and (match := HUB_GGUF.fullmatch(text)):
        return downloads.hub_gguf(match[1], match[2], progress)
    in_catalogue = f", a name in the catalogue ({', '.join(names)})" if names else ""
    raise SimdrtError(
        f"{text!r} is not a file, a folder{in_catalogue} or a Hugging Face owner/repo"
    )


def open_tokenizer(name: str | os.PathLike[str], progress: bool) -> Tokenizer:
    """From a tokenizer file, a GGUF file, a folder with a `tokenizer.json`, or a hub name."""
    with reading(_spelled("a tokenizer", name)):
        path = _locate(name, progress, with_weights=False)
        if path.is_dir():
            if not (path / "tokenizer.json").exists():
                raise SimdrtError(f"{path} has no tokenizer.json; name a tokenizer file with -z")
            path /= "tokenizer.json"
        if _is_gguf(path):
            return _gguf_tokenizer(path)
        start = read_start(path, 4)  # a tokenizer.bin starts with a small number
        if path.suffix != ".json" and (b"{" not in start or b"\0" in start):
            return llama2c.open_tokenizer(path)
        from simdrt.loaders import tokenizer_json  # imports `tokenizers`

        return tokenizer_json.open_tokenizer(path)


def tokenizer_for(source: Source, name: str | os.PathLike[str] | None, progress: bool) -> Tokenizer:
    vocab_size = source.checkpoint.config.vocab_size
    if name is not None:
        tokenizer = open_tokenizer(name, progress)
        tokenizer._chat_template = tokenizer._chat_template or source.chat_template
    elif source.own_tokenizer:
        tokenizer = source.own_tokenizer()
    else:
        tokenizer = _search(source.path.parent, vocab_size, progress)
        logger.info("using the tokenizer %s", tokenizer._path)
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
