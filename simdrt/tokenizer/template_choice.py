"""Which chat template a tokenizer goes by. It needs no Jinja, so a plain start may ask."""

from simdrt.tokenizer.base import Tokenizer

# The templates that a vocabulary gives away: the markers of each, of which the last ends a turn.
TELLING_MARKERS = {
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "phi3": ("<|user|>", "<|assistant|>", "<|end|>"),
    "mistral-v7-tekken": ("[SYSTEM_PROMPT]", "[INST]", "[/INST]", "</s>"),
}


def guessed_name(tokenizer: Tokenizer) -> str | None:
    """For one with no template of its own."""
    if tokenizer._chat_template or tokenizer._other_templates:
        return None
    tags = tokenizer._tags.keys()
    return next((name for name, marks in TELLING_MARKERS.items() if tags >= {*marks}), None)


def turn_ends(tokenizer: Tokenizer) -> set[int]:
    """Of a template that it only names or gives away, and so may not list as an end token."""
    markers = TELLING_MARKERS.get(guessed_name(tokenizer) or tokenizer._chat_template or "", ())
    return {tokenizer._tags[end] for end in markers[-1:] if end in tokenizer._tags}
