"""A `tokenizer.json` or `vocab.txt`, with the settings and the chat template that lie beside it."""

from pathlib import Path
from typing import Any

import tokenizers

from simdrt.loaders.files import blaming, not_a, read_json_object
from simdrt.settings import typed
from simdrt.tokenizer.hugging_face import HuggingFaceTokenizer

GENERIC_CLASSES = "PreTrainedTokenizerFast", "TokenizersBackend"  # which take the file as it is
BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def open_tokenizer(path: Path) -> HuggingFaceTokenizer:
    settings_path = path.with_name("tokenizer_config.json")
    settings = read_json_object(settings_path, optional=True)
    with blaming(settings_path):
        adds_bos = typed(settings, "add_bos_token", bool)
    template = chat_template(path.parent, settings)
    try:
        text = path.read_text("utf-8-sig")
        inner = (
            _of_words(text, settings)
            if path.suffix == ".txt"
            else tokenizers.Tokenizer.from_str(text)
        )
        is_final = path.suffix != ".txt" and settings.get("tokenizer_class") in GENERIC_CLASSES
        if isinstance(inner.normalizer, tokenizers.normalizers.BertNormalizer) and not is_final:
            for theirs in BERT_OPTIONS.keys() & settings.keys():  # as in `transformers`
                setattr(inner.normalizer, BERT_OPTIONS[theirs], settings[theirs])
        inner.no_padding()
        inner.no_truncation()
        bos_id, eos_id = (_marked(inner, settings.get(key)) for key in ("bos_token", "eos_token"))
        # A post-processor that writes BOS shows as a special token before the text's own.
        sample = inner.encode("a")
        if writes_bos := sample.special_tokens_mask[:1] == [1]:
            bos_id = sample.ids[0]
        end_ids = () if eos_id is None else (eos_id,)
        adds_bos = writes_bos if adds_bos is None else adds_bos
        added = inner.get_added_tokens_decoder()
        unused = unembedded(path.parent, {t: e.content for t, e in added.items() if e.special})
        return HuggingFaceTokenizer(path, inner, bos_id, end_ids, adds_bos, template, unused)
    except Exception as error:  # `tokenizers` raises no narrower type
        raise not_a(
            "usable vocab.txt" if path.suffix == ".txt" else "usable tokenizer.json",
            path,
            str(error),
        ) from error


def _of_words(text: str, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """BERT's vocab.txt has a piece on each line."""
    from simdrt.tokenizer.word_level import wordpiece

    unknown, start, end = (
        content_of(settings.get(f"{name}_token")) or f"[{name.upper()}]"
        for name in ("unk", "cls", "sep")
    )
    inner = wordpiece(text.rstrip("\n").split("\n"), unknown)
    markers = [(marker, inner.token_to_id(marker)) for marker in (end, start)]
    inner.post_processor = tokenizers.processors.BertProcessing(*markers)
    inner.add_special_tokens([unknown, start, end])
    return inner


def unembedded(folder: Path, markers: dict[int, str]) -> set[int]:
    """Gemma 3's text-only models list a marker for images that their embedding has no row for."""
    tokens = {token for token, content in markers.items() if content == "<image_soft_token>"}
    settings = read_json_object(folder / "config.json", optional=True) if tokens else {}
    return {token for token in tokens if token == settings.get("vocab_size")}


def _marked(inner: tokenizers.Tokenizer, setting: object) -> int | None:
    content = content_of(setting)
    return None if content is None else inner.token_to_id(content)


def content_of(setting: object) -> str | None:
    """The text of a token that a settings file names."""
    match setting:
        case str(content) | {"content": str(content)}:
            return content
    return None


def chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8-sig", errors="replace")
    listed = settings.get("chat_template")
    for entry in listed if isinstance(listed, list) else [listed]:
        match entry:
            case str(template) | {"name": "default", "template": str(template)}:
                return template
    return None
