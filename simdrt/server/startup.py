"""From the command's names and flags to the models that are served. All downloads happen here."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from simdrt.checkpoints.sources import DEFAULT_MODEL, open_model
from simdrt.checkpoints.towers import download_tower
from simdrt.errors import SimdrtError
from simdrt.generation.options import Given
from simdrt.model.encoder import require_task
from simdrt.model.inventory import Downloaded, downloaded
from simdrt.model.loading import LoadOptions, resolve
from simdrt.server.models import EMBED, GENERATE, RERANK, Models, Served

logger = logging.getLogger(__name__)

FOR_THE_FIRST = "lora", "tokenizer", "chat_template", "draft", "mmproj"  # each describes one model
FOR_ENCODERS_TOO = "threads", "no_fuse"  # beside a decoder; the others would change the vectors


def chosen_models(
    names: Sequence[str], roles: Mapping[str, str | None], given: Given, may_find: bool
) -> Models:
    """`roles` has names by task, and `given` the flags. With no name, it may find what there is."""
    wanted = [(name, "") for name in names] + [(n, t) for t, n in roles.items() if n is not None]
    finds, wanted = may_find and not wanted, wanted or [(DEFAULT_MODEL, GENERATE)]
    if not names and len(wanted) > 1 and (given["tokenizer"] or given["lora"]):
        raise ValueError("-z and --lora describe one model, and there are two encoders")
    shared = {name: value for name, value in given.items() if name not in FOR_THE_FIRST}
    opened, failures = list[tuple[Downloaded, Given]](), list[SimdrtError]()
    for index, (name, task) in enumerate(wanted):
        own = shared if index else given
        owns_context = not finds and (not names or (len(names) == 1 and not index))
        try:
            opened.append((_open(name, task, own, owns_context), own))
        except SimdrtError as error:
            failures.append(error)
            if not finds:  # it is listed, so that `any` means no other, and its files may mend
                opened.append((Downloaded(name, Path(name), task or GENERATE, "", 0, 0), own))
    has_decoder = finds or any(facts.task == GENERATE for facts, _ in opened)

    def find() -> list[Served]:
        usable = [m for m in downloaded() if m.task != "draft" and m.name != str(m.path)]
        return [_served(m, shared, has_decoder) for m in usable if not m.guesses_pooling]

    if len(failures) == len(wanted) and (not finds or any(map(given.get, FOR_THE_FIRST))):
        raise failures[0]
    if not opened and not find():
        raise failures[0]
    for failure in failures:
        logger.warning("simdrt: warning: %s", failure)
    if opened and opened[0][0].task != GENERATE:
        _refuse_flags_for_text(given, "draft", "chat_template")
    if not has_decoder:
        _refuse_flags_for_text(given, "special", "think", "prompt_cache")
    return Models([_served(*each, has_decoder) for each in opened], find if finds else None)


def _refuse_flags_for_text(given: Given, *names: str) -> None:
    for name in names:
        if given.get(name) is False if name == "think" else given.get(name):
            flag = "--no-think" if name == "think" else f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} is for a first MODEL that writes text; name one")


def _open(name: str, task: str, given: Given, owns_context: bool) -> Downloaded:
    """Downloads all that a load will need, and refuses what it can see to be wrong."""
    options = LoadOptions.among({**given, "model": name})
    options = options if owns_context else replace(options, context=None)
    spec = resolve(options, encodes=task != GENERATE if task else None)
    if not task and spec.source.has_pooling and not spec.is_encoder:
        return _open(name, EMBED, given, owns_context)
    facts = Downloaded.of(name, spec.source)
    if task in (EMBED, RERANK):
        require_task(facts.task, task)
    if facts.task == "draft":
        raise SimdrtError(f"{name} is a draft head: name its model, and give this as --draft")
    if options.tokenizer or not spec.source.own_tokenizer:
        _ = spec.tokenizer
    with contextlib.suppress(SimdrtError):  # offline, it still writes text
        download_tower(spec.source, name, options.progress)
    if given.get("draft") is not None and facts.task == GENERATE:
        open_model(given["draft"], options.progress)
    return replace(facts, context_length=spec.checkpoint.config.context_length)


def _served(facts: Downloaded, given: Given, has_decoder: bool) -> Served:
    if has_decoder and facts.task != GENERATE:
        given = {name: given.get(name) for name in (*FOR_ENCODERS_TOO, *FOR_THE_FIRST)}
    # One context is given for all the models, so it is only a limit.
    context = given.get("context") and min(given["context"], facts.context_length)
    own = {"model": facts.name, "context": context or None, "progress": False}
    flags = {name: given.get(name) for name in ("speculate", "draft", "special", "think")}
    facts = replace(facts, context_length=context or facts.context_length)
    return Served(facts, LoadOptions.among({**given, **own}), flags)
