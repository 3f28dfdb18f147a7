"""The sampling that a model's makers recommend, under the names of simdrt's options."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simdrt.loaders.files import read_json_object
from simdrt.loaders.gguf import under

if TYPE_CHECKING:
    from gguf import GGUFWriter

logger = logging.getLogger(__name__)

GGUF_GROUP = "general.sampling"

# option -> its key in generation_config.json, its key in GGUF, and its range
KEYS = {
    "temperature": ("temperature", "temp", 0, 100),
    "top_p": ("top_p", "top_p", 0, 1),
    "top_k": ("top_k", "top_k", 0, 2**31 - 1),
    "min_p": ("min_p", "min_p", 0, 1),
    "repeat_penalty": ("repetition_penalty", "penalty_repeat", 0.01, 100),
}
# What else either kind of file may recommend, and the value that turns it off.
NOT_APPLIED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "dola_layers"], 0),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"], 0),
    **dict.fromkeys(["sequence_bias", "forced_bos_token_id", "forced_eos_token_id"], 0),
    **dict.fromkeys(["stop_strings", "min_length", "min_new_tokens", "token_healing"], 0),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"], 0),
    **dict.fromkeys(["mirostat", "xtc_probability", "penalty_last_n", "sequence"], 0),
}


def of_folder(folder: Path) -> dict[str, float]:
    settings = read_json_object(folder / "generation_config.json", optional=True)
    if settings.get("do_sample") is False:
        settings["temperature"] = 0
    _warn_of_the_rest(settings)
    return _checked({name: settings.get(key) for name, (key, *_) in KEYS.items()})


def of_gguf(every_setting: Mapping[str, Any]) -> dict[str, float]:
    settings = under(every_setting, GGUF_GROUP)
    _warn_of_the_rest(settings | under(every_setting, "tokenizer.ggml"))  # has suppress_tokens
    return _checked({name: settings.get(key) for name, (_, key, *_) in KEYS.items()})


def add_to_gguf(writer: "GGUFWriter", sampling: Mapping[str, float]) -> None:
    for name, value in sampling.items():
        add = writer.add_int32 if name == "top_k" else writer.add_float32
        add(f"{GGUF_GROUP}.{KEYS[name][1]}", value)  # type: ignore[arg-type]


def _warn_of_the_rest(settings: Mapping[str, Any]) -> None:
    if names := [name for name, off in NOT_APPLIED.items() if (settings.get(name) or off) != off]:
        logger.warning("leaving out the model's recommended %s", ", ".join(names))


def _checked(found: dict[str, Any]) -> dict[str, float]:
    sampling: dict[str, float] = {}
    for name, value in found.items():
        *_, low, high = KEYS[name]
        if type(value) in (int, float) and low <= value <= high:
            # Float32 has 0.6 as 0.60000002.
            sampling[name] = int(value) if name == "top_k" else float(f"{value:.6g}")
        elif value is not None:
            logger.warning("the model recommends a %s of %r, which cannot be used", name, value)
    return sampling
