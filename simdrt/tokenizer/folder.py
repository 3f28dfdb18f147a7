"""A Hugging Face folder's tokenizer, as `transformers` reads it: `tokenizer.json` or the older text
files, and what the small files beside them add."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, processors
from tokenizers.processors import TemplateProcessing
from xxhash import xxh3_128_digest

from simdrt.errors import SimdrtError
from simdrt.files import as_text, blaming, not_a, read_json_object, read_text, read_whole
from simdrt.settings import typed
from simdrt.tokenizer.base import Tokenizer, say_once
from simdrt.tokenizer.builders import byte_level, wordpiece
from simdrt.tokenizer.hugging_face import (
    HuggingFaceCodec,
    changed,
    parsed,
    prepend_of,
    require_small_ids,
    use_spacing,
    with_prefix_space,
)
from simdrt.tokenizer.stored import cached
from simdrt.tokenizer.vocabulary import MAX_TOKENS, Prepend

GENERIC = "TokenizersBackend"  # the class that takes its files as they are
OLDER_NAMES = {"PreTrainedTokenizer": GENERIC}
# `transformers` gives these models a class, whichever their files name...
FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer", "qwen3_5": "Qwen3_5Tokenizer"} | dict.fromkeys(
    ["mistral", "ministral", "ministral3", "phi3", "granite", "granitemoe", "granitemoehybrid"],
    GENERIC,
)
# ...and these if their files name none.
USUAL_CLASSES = {
    **dict.fromkeys(["qwen3", "qwen3_moe"], "Qwen2Tokenizer"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "GemmaTokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "gpt2": "GPT2Tokenizer",
    "bert": "BertTokenizer",
}
# The special tokens of a class, unless the files name others.
_QWEN = dict.fromkeys(["unk", "eos", "pad"], "<|endoftext|>")
USUAL_TOKENS = {
    "LlamaTokenizer": {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
    "GemmaTokenizer": {name: f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(["unk", "bos", "eos"], "<|endoftext|>"),
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
    "BertTokenizer": {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
}
# Special tokens that the vocabulary lacks get ids in this order, and then any others.
NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
LISTS = "extra_special_tokens", "additional_special_tokens"
FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"

BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# How the byte-level classes cut text into words, by GGUF's names.
CLASS_RULES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}


class TokenizerSettings:
    """A newer `tokenizer_config.json` has them all. An older one leaves some to two other files."""

    def __init__(self, folder: Path) -> None:
        path, config_path = folder / "tokenizer_config.json", folder / "config.json"
        self._folder, self.values = folder, read_json_object(path, optional=True)
        config = read_json_object(config_path, optional=True)
        with blaming(config_path):
            self.n_rows = (typed(config, "text_config", dict, {}) | config).get("vocab_size")
            self.n_rows = self.n_rows if type(self.n_rows) is int else None  # of the embedding
            model_type = typed(config, "model_type", str, "")
        self._is_older, added_ids = "added_tokens_decoder" not in self.values, {}
        if self._is_older:
            self.values |= read_json_object(folder / "special_tokens_map.json", optional=True)
            added_ids = read_json_object(folder / "added_tokens.json", optional=True)
        self.source = config, self.values, added_ids  # all that it has read
        self.notices: list[tuple[str, int]] = []
        with blaming(path):
            name = typed(config | self.values, "tokenizer_class", str, "").removesuffix("Fast")
            self.stated_class = OLDER_NAMES.get(name, name) or USUAL_CLASSES.get(model_type)
            self.tokenizer_class = FORCED_CLASSES.get(model_type, self.stated_class)
            self.adds_bos, self.adds_eos, self.adds_space, self._is_legacy = (
                typed(self.values, key, bool)
                for key in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy")
            )
            self.named, self._unnamed = self._special_tokens()
            self.added = self._added_tokens(added_ids)

    def prepend(self, own: Prepend) -> Prepend:
        """Where a SentencePiece vocabulary adds a space: by its `own` rule, but for what is stated.

        `transformers` 5 would put its class's defaults before the rule that the model learned.
        """
        if not (own is not Prepend.NEVER if self.adds_space is None else self.adds_space):
            return Prepend.NEVER
        if self._is_legacy is False:
            return Prepend.FIRST
        if self._is_legacy and own in (Prepend.NEVER, Prepend.FIRST):
            return Prepend.ALWAYS
        return Prepend.FIRST if own is Prepend.NEVER else own

    def add_tokens(self, inner: tokenizers.Tokenizer, usual: dict[str, str] | None = None) -> None:
        """Call it once `inner` has its normaliser. `usual` are the file's own special tokens."""
        usual = USUAL_TOKENS.get(self.tokenizer_class or "", usual or {})
        for name, content in usual.items():
            is_known = inner.token_to_id(content) is not None
            if f"{name}_token" not in self.values and (
                is_known or content in map(str, self.added.values())
            ):
                self.named[f"{name}_token"] = AddedToken(content, special=True)
        wanted = self._wanted_tokens(inner.get_added_tokens_decoder())
        new = [token.content for token in wanted if inner.token_to_id(token.content) is None]
        # A padding token, say, is often listed or named and given no row in the embedding.
        room = max(0, self.n_rows - inner.get_vocab_size()) if new and self.n_rows else len(new)
        rowless = {*new[room:]}
        inner.add_tokens([token for token in wanted if token.content not in rowless])
        for token, entry in self.added.items():
            found = inner.token_to_id(entry.content)
            if found != token and token < (self.n_rows or MAX_TOKENS):
                place = "left out" if found is None else f"token {found}, as in transformers"
                listing = f"{self._folder} lists {entry.content!r} as token {token}"
                self._say(f"{listing}, but it is {place}", logging.WARNING)
                break

    def _say(self, notice: str, level: int) -> None:
        self.notices.append((notice, level))
        say_once(notice, level)

    def _wanted_tokens(self, own: dict[int, AddedToken]) -> list[AddedToken]:
        """The listed ones by their ids, and then the special ones that are not listed."""
        listed = self.added | own if self._is_older else own | self.added
        wanted = {listed[token].content: listed[token] for token in sorted(listed)}
        named = [*filter(None, map(self.named.get, [*NAMES, *self.named]))]
        for token in *named, *self._unnamed:
            wanted.setdefault(token.content, token)
        for content in map(str, named):
            wanted[content] = changed(wanted[content], special=True)
        if USUAL_TOKENS.get(self.tokenizer_class or "") is _QWEN:  # these forget the other flags
            wanted |= {str(t): AddedToken(str(t), special=True) for t in (*named, *self._unnamed)}
        return [*wanted.values()]

    def write_markers(self, inner: tokenizers.Tokenizer, bos_by_default: bool = False) -> None:
        """Around each text, for a file that has no post-processor to say so."""
        adds_bos = bos_by_default if self.adds_bos is None else self.adds_bos
        wanted = {"bos_token": adds_bos, "eos_token": self.adds_eos}
        ids = {n: inner.token_to_id(str(self.named.get(n, ""))) for n in wanted if wanted[n]}
        ids = {name: token for name, token in ids.items() if token is not None}
        first, second = (
            [f"{part}:{n}" for part in ("bos_token", text, "eos_token") if part in (text, *ids)]
            for n, text in enumerate(["$A", "$B"])
        )
        inner.post_processor = TemplateProcessing(first, first + second, [*ids.items()])

    def tokenizer(self, path: Path, inner: tokenizers.Tokenizer) -> Tokenizer:
        spellings = {name: token.content for name, token in self.named.items()}
        bos_id, eos_id = (
            inner.token_to_id(spellings[name]) if name in spellings else None for name in NAMES[:2]
        )
        # A post-processor that writes BOS shows as a special token before the text's own.
        sample = inner.encode("a")
        if writes_bos := sample.special_tokens_mask[:1] == [1]:
            bos_id = sample.ids[0]
        adds_bos = writes_bos if self.adds_bos is None else self.adds_bos
        if adds_bos != writes_bos and bos_id is not None:
            overruled = f"{path}, which transformers 5 would go by"
            self._say(f"add_bos_token overrules {overruled}", logging.INFO)
        # Gemma 3's text-only models list a marker for images that their embedding has no row for.
        unused = {inner.token_to_id("<image_soft_token>")} & {self.n_rows}
        templates = dict(self.templates)
        return Tokenizer(
            codec=HuggingFaceCodec(path, inner, unused),
            bos_id=bos_id,
            adds_bos=adds_bos,
            has_bos_rule=writes_bos or self.adds_bos is not None,
            end_ids=() if eos_id is None else (eos_id,),
            chat_template=templates.pop("default", None),
            other_templates=templates,
            special_tokens=spellings,
            n_rows=self.n_rows or 0,
        )

    def _special_tokens(self) -> tuple[dict[str, AddedToken], list[AddedToken]]:
        """Those with a name, which a template may use, and those without."""
        named, unnamed = {k: v for k, v in self.values.items() if k.endswith("_token")}, list[Any]()
        for more in map(self.values.get, LISTS):
            named |= more if isinstance(more, dict) else {}
            unnamed = unnamed or (more if isinstance(more, list) else [])
        tokens = {name: _token(value, special=True) for name, value in named.items()}
        others = (_token(value, special=True) for value in unnamed)
        return {name: token for name, token in tokens.items() if token}, [*filter(None, others)]

    def _added_tokens(self, older_ids: dict[str, Any]) -> dict[int, AddedToken]:
        special = {token.content for token in (*self.named.values(), *self._unnamed)}
        older = {str(t): {"content": s, "special": s in special} for s, t in older_ids.items()}
        added = {}
        for token, entry in typed(self.values, "added_tokens_decoder", dict, older).items():
            if not (token.isdecimal() and float(token) < MAX_TOKENS and (found := _token(entry))):
                raise SimdrtError(f"the added token {token!r:.60} is damaged or out of range")
            added[int(token)] = found
        return added

    @functools.cached_property
    def templates(self) -> dict[str, str]:
        """By name. Files of their own win over the settings, and those over a processor's.

        Pictures go through a processor, and so by its template: the others may lack their place.
        """
        paths = {p.stem: p for p in sorted(self._folder.glob("additional_chat_templates/*.jinja"))}
        if (path := self._folder / "chat_template.jinja").is_file():
            paths["default"] = path
        processors = listed_templates(
            read_json_object(self._folder / "chat_template.json", optional=True)
        )
        templates = {name: read_text(path) for name, path in paths.items()}
        templates = templates or listed_templates(self.values) or processors
        if (for_pictures := processors.get("default")) not in (None, templates.get("default")):
            templates["pictures"] = for_pictures
        return templates


def listed_templates(settings: dict[str, Any]) -> dict[str, str]:
    listed, templates = settings.get("chat_template"), {}
    if isinstance(listed, dict):
        listed = [{"name": name, "template": template} for name, template in listed.items()]
    for entry in listed if isinstance(listed, list) else [{"name": "default", "template": listed}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
    return templates


def content_of(setting: object) -> str | None:
    """The text of a token that a settings file names."""
    match setting:
        case str(content) | {"content": str(content)}:
            return content
    return None


def _token(setting: Any, **flags: bool) -> AddedToken | None:
    if not (content := content_of(setting)):
        return None
    stated = setting if isinstance(setting, dict) else {}
    flags = {flag: typed(stated, flag, bool) for flag in FLAGS if flag in stated} | flags
    return AddedToken(content, **{flag: on for flag, on in flags.items() if on is not None})


def read_tokenizer(path: Path) -> Tokenizer:
    settings = TokenizerSettings(path.parent)
    if reader := {"vocab.txt": _of_words, "vocab.json": _of_merges}.get(path.name):
        return _built(path, path.name, lambda: reader(path, settings), settings)
    data = read_whole(path)
    files = str(path), xxh3_128_digest(data), settings.source, settings.templates
    source = files, tokenizers.__version__  # an entry holds that library's own JSON

    def build() -> Tokenizer:
        return _built(path, "tokenizer.json", lambda: parsed(as_text(data, path)), settings)

    return cached(path, source, build, settings.notices)


def _built(
    path: Path, kind: str, read: Callable[[], tokenizers.Tokenizer], settings: TokenizerSettings
) -> Tokenizer:
    try:
        inner = read()
        _follow_settings(path, inner, settings)
        settings.add_tokens(inner)
        if kind == "vocab.json":
            settings.write_markers(inner)
        return settings.tokenizer(path, inner)
    except SimdrtError:
        raise
    except Exception as error:  # `tokenizers` raises no narrower type
        raise not_a(f"usable {kind}", path, str(error)) from error


def _follow_settings(path: Path, inner: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    """A class of `transformers` lets some of them overrule the file."""
    name, is_byte_level = settings.tokenizer_class, isinstance(inner.decoder, decoders.ByteLevel)
    if isinstance(inner.normalizer, normalizers.BertNormalizer) and name != GENERIC:
        for theirs in BERT_OPTIONS.keys() & settings.values.keys():
            setattr(inner.normalizer, BERT_OPTIONS[theirs], settings.values[theirs])
    elif is_byte_level and name in CLASS_RULES and settings.adds_space is not None:
        inner.pre_tokenizer = with_prefix_space(inner.pre_tokenizer, settings.adds_space)
    elif name == "LlamaTokenizer" and isinstance(inner.model, models.BPE) and not is_byte_level:
        own = prepend_of(inner)
        if (stated := settings.prepend(own)) is not own:
            use_spacing(inner, stated)


def _of_words(path: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    """BERT's vocab.txt has a piece on each line."""
    settings.tokenizer_class = "BertTokenizer"
    unknown, start, end = (
        str(settings.named.get(f"{name}_token", f"[{name.upper()}]"))
        for name in ("unk", "cls", "sep")
    )
    inner = wordpiece(_lines(path), unknown)
    markers = [(marker, inner.token_to_id(marker)) for marker in (end, start)]
    inner.post_processor = processors.BertProcessing(*markers)
    return inner


def _of_merges(path: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    """Only the class says how text is cut into words."""
    if settings.tokenizer_class not in CLASS_RULES:
        settings.tokenizer_class = settings.stated_class
    if not (rule := CLASS_RULES.get(settings.tokenizer_class or "")):
        raise ValueError(f"tokenizer_class must be one of {', '.join(CLASS_RULES)}")
    lines = _lines(path.with_name("merges.txt"))
    merges = [line for line in lines if line and not line.startswith("#version")]
    ids = read_json_object(path)
    require_small_ids(ids.values())
    return byte_level(ids, merges, rule, uses_nfc=rule != "gpt-2")


def _lines(path: Path) -> list[str]:
    """No token of these files has a space or a tab, though one may be a rarer kind of space."""
    if not (text := read_text(path).rstrip(" \t\n")):
        raise SimdrtError(f"{path} is empty")
    return [line.rstrip(" \t") for line in text.split("\n")]
