"""What a batch job's stamp holds of a tokenizer, besides its file."""

from typing import Any

from simdrt.loaders.files import read_json_object
from simdrt.loaders.sources import Source
from simdrt.loaders.tokenizer_files import open_tokenizer
from simdrt.tokenizer.base import Tokenizer


def stamp_of(tokenizer: Tokenizer, source: Source) -> dict[str, Any]:
    return {
        "start": [tokenizer.bos_id, tokenizer._adds_bos],
        "ends": sorted(source.end_ids.union(tokenizer._end_ids)),
        "template": tokenizer._chat_template,
    }


def first_stamp_of(
    tokenizer: Tokenizer, source: Source, lacked_template: bool = False
) -> dict[str, Any]:
    """As the first release had it, which read fewer files, and lent a GGUF's template alone."""
    first = open_tokenizer(tokenizer._path, progress=False)
    if tokenizer._path.suffix == ".json":
        _forget_later_files(first, lacked_template)
    if source.vocabulary:
        first._chat_template = first._chat_template or source.vocabulary.chat_template
    return stamp_of(first, source)


def _forget_later_files(tokenizer: Tokenizer, lacked_template: bool) -> None:
    from simdrt.loaders.tokenizer_settings import content_of, listed_templates
    from simdrt.tokenizer.hugging_face import parsed  # these import `tokenizers`

    path = tokenizer._path
    inner = parsed(path.read_text("utf-8-sig"))
    settings = read_json_object(path.with_name("tokenizer_config.json"), optional=True)
    bos_id, eos_id = (
        inner.token_to_id(content_of(settings.get(key)) or "") for key in ("bos_token", "eos_token")
    )
    if inner.encode("a").special_tokens_mask[:1] != [1]:  # or the post-processor has said which
        tokenizer.bos_id, tokenizer._adds_bos = bos_id, tokenizer._adds_bos and bos_id is not None
    tokenizer._end_ids = () if eos_id is None else (eos_id,)
    if lacked_template or not path.with_name("chat_template.jinja").is_file():
        is_dict = isinstance(settings.get("chat_template"), dict)
        tokenizer._chat_template = None if is_dict else listed_templates(settings).get("default")
