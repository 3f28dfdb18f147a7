"""Reads a tokenizer from any kind of file, and fits one to a model or to an adapter."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_128_digest

from simdrt.checks import whole_if_exact
from simdrt.errors import SimdrtError
from simdrt.files import blaming, read_json_object, read_start, read_text, reading, spelled
from simdrt.files.gguf import GgufFile, is_gguf, read_gguf, under
from simdrt.spelling import did_you_mean
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.codec import Codec
from simdrt.tokenizer.gguf import read_vocabulary
from simdrt.tokenizer.scored import ScoredCodec, llama2c_bytes, parse_llama2c, read_llama2c
from simdrt.tokenizer.stored import cached
from simdrt.tokenizer.vocabulary import Conventions, Scheme, Vocabulary

logger = logging.getLogger(__name__)

VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json"  # best first
# Protobuf's tags for a list of pieces and for the first one's text, each before a length.
SENTENCEPIECE_START = re.compile(rb"\n.\n[^\0{]", re.DOTALL)
# An embedding may be padded past its vocabulary, to a round size or for tokens yet to come.
MAX_PADDING, MAX_PADDING_SHARE = 64, 0.05
MAX_TEMPLATE_BYTES = 2**20


def read_tokenizer(path: Path) -> Tokenizer:
    """From a tokenizer file, a GGUF file, or a folder with a tokenizer file."""
    with reading(path):
        if path.is_dir():
            if not (found := _file_in(path)):
                advice = "name a tokenizer file with -z"
                raise SimdrtError(f"{path} has no tokenizer.json or tokenizer.model; {advice}")
            path = found
        if is_gguf(path):
            with blaming(path):
                file = read_gguf(path)
            return of_gguf(file, path)
        start = read_start(path, 4)
        is_text = path.suffix == ".json" or path.name == "vocab.txt"
        if not is_text and SENTENCEPIECE_START.match(start):
            from simdrt.tokenizer import sentencepiece  # imports `sentencepiece`

            return sentencepiece.read_tokenizer(path)
        # A tokenizer.bin starts with a small number.
        if not is_text and (b"{" not in start or b"\0" in start):
            return _of_llama2c(path)
        from simdrt.tokenizer import folder  # imports `tokenizers`

        return folder.read_tokenizer(path)


def _file_in(folder: Path) -> Path | None:
    return next(filter(Path.exists, map(folder.joinpath, VOCABULARY_FILES)), None)


def of_gguf(file: GgufFile, path: Path) -> Tokenizer:
    def build() -> Tokenizer:
        with blaming(path):
            vocabulary = read_vocabulary(file)
        return tokenizer_of(vocabulary, path)

    source = file.settings.get("general.architecture"), under(file.settings, "tokenizer")
    return cached(path, source, build)


def _of_llama2c(path: Path) -> Tokenizer:
    data = llama2c_bytes(path)
    return cached(
        path, xxh3_128_digest(data), lambda: tokenizer_of(parse_llama2c(data, path), path)
    )


def tokenizer_of(vocabulary: Vocabulary, path: Path) -> Tokenizer:
    with blaming(path):
        codec = _codec_of(path, vocabulary)
    return Tokenizer(codec=codec, n_rows=len(vocabulary.pieces), **vocabulary.conventions())


def _codec_of(path: Path, vocabulary: Vocabulary) -> Codec:
    if not vocabulary.description and vocabulary.model in (Scheme.SENTENCEPIECE, Scheme.GEMMA_4):
        return ScoredCodec(path, vocabulary)
    if not vocabulary.description and vocabulary.model not in [*Scheme]:
        raise SimdrtError(
            f"the tokenizer model {vocabulary.model!r} is not supported; name a tokenizer with -z"
        )
    from simdrt.tokenizer.builders import codec_of  # imports `tokenizers`

    return codec_of(path, vocabulary)


def open_chat_template(name: str | os.PathLike[str]) -> str:
    """The text of a Jinja file, or of a template that has a name."""
    from simdrt.tokenizer.chat_template import NAMED, require_template  # imports Jinja

    path = Path(spelled("chat_template", name))
    if name in NAMED:
        return NAMED[name]
    if not os.path.isfile(path):
        guess = did_you_mean(str(path), NAMED)
        raise ValueError(f"chat_template must be a Jinja file, or one of {', '.join(NAMED)}{guess}")
    text = read_text(path, MAX_TEMPLATE_BYTES)
    with blaming(path):
        return require_template(text)


def end_ids(folder: Path) -> frozenset[int]:
    """The tokens that end a text, which either of two files may list."""
    ids: list[int] = []
    for name in "config.json", "generation_config.json":
        settings = read_json_object(folder / name, optional=True)
        listed, inner = settings.get("eos_token_id"), settings.get("text_config")
        if listed is None and isinstance(inner, dict):
            listed = inner.get("eos_token_id")
        if listed is not None:
            ids += map(whole_if_exact, listed if isinstance(listed, list) else [listed])
        if not all(type(token) is int for token in ids):
            raise SimdrtError(f"{folder / name}: eos_token_id is {listed!r}, not token ids")
    return frozenset(ids)


def fits(n_tokens: int, n_rows: int) -> bool:
    return 0 <= n_rows - n_tokens <= max(MAX_PADDING, MAX_PADDING_SHARE * n_rows)


def find_in(folder: Path, n_rows: int) -> Tokenizer | None:
    """The `.bin` file there that is a tokenizer for such an embedding, whatever its name."""
    found = {}
    for path in sorted(folder.glob("*.bin")):
        try:
            # The size rules out most files unread: a token takes 9 bytes or more, and seldom 20.
            if 8 * n_rows < path.stat().st_size < 40 * n_rows:
                found[path] = _of_llama2c(path)
        except (SimdrtError, OSError) as error:
            if path.name.startswith("tok"):
                logger.warning("passing over a tokenizer: %s", error)
    sizes = {path: tokenizer.vocab_size for path, tokenizer in found.items()}
    exact = [path for path in found if sizes[path] == n_rows]
    paths = exact or [path for path in found if fits(sizes[path], n_rows)]
    if any(read_llama2c(path) != read_llama2c(paths[0]) for path in paths[1:]):
        names = " and ".join(map(str, paths))
        raise SimdrtError(f"{names} fit the model, and differ; choose one with -z")
    return found[paths[0]] if paths else None


def in_place_of(own: Conventions, other: Tokenizer) -> Tokenizer:
    """A tokenizer that stands in for a GGUF file's own keeps what only that file says."""
    if not other.chat_template and not other.other_templates:
        other = replace(other, chat_template=own.chat_template, other_templates=own.other_templates)
    known = range(other.vocab_size)  # it may be the wrong one
    lacks_bos = other.bos_id is None or not other.has_bos_rule
    if lacks_bos and own.bos_id is not None and own.bos_id in known:
        other = replace(other, bos_id=own.bos_id, adds_bos=own.adds_bos)
    other = replace(other, end_ids=other.end_ids or tuple(t for t in own.end_ids if t in known))
    named = {**own.special_tokens, **other.bos_and_eos, **other.special_tokens}
    fill_ids = {role: token for role, token in own.fill_ids.items() if token in known}
    return replace(other, special_tokens=named, fill_ids=other.fill_ids or fill_ids)


def as_trained(
    base: Tokenizer, folder: Path, n_rows: int, keeps_vocabulary: bool, keeps_template: bool
) -> Tokenizer:
    """With what training saved beside an adapter: a whole tokenizer, or only its settings.

    It keeps what the user has chosen, and from `base` whatever the folder lacks.
    """
    from simdrt.tokenizer.folder import TokenizerSettings  # imports `tokenizers`

    with reading(folder):
        settings = TokenizerSettings(folder)
        templates = {} if keeps_template else dict(settings.templates)
    tokenizer, added = base, [token.content for token in settings.added.values()]
    if not keeps_vocabulary and (path := _file_in(folder)) and path.name != "vocab.txt":
        own = read_tokenizer(path)
        added += own.codec.tags
        # A token for padding or for images may have no row in the embedding, as no text has it.
        rowless = {*map(own.codec.spelling, range(n_rows, own.vocab_size))}
        if not rowless or not rowless <= {*map(str, settings.named.values())}:
            tokenizer = own

    def token_of(text: str) -> int:
        if len(ids := tokenizer.encode(text, bos=False, special=True)) != 1:
            raise SimdrtError(
                f"the adapter in {folder} uses {text!r:.60}, which is not a token of this model; "
                "save it with its tokenizer, and with save_embedding_layers=True"
            )
        return ids[0]

    for text in added:  # or the model would get a template's marker as plain text
        if any(text in template for template in templates.values()):
            token_of(text)
    ends, named = [*base.end_ids, *sorted(end_ids(folder))], tokenizer.special_tokens
    if eos := settings.named.get("eos_token"):
        ends.insert(0, token_of(eos.content))
        named = {**tokenizer.named_tokens, "eos_token": eos.content}
    default, others = base.chat_template, base.other_templates
    if templates:
        default, others = templates.pop("default", None), templates
    return replace(
        tokenizer,
        end_ids=tuple(dict.fromkeys(ends)),
        special_tokens=named,
        chat_template=default,
        other_templates=others,
    )
