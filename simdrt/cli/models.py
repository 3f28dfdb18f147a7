"""simdrt models: list the models that are downloaded, the catalogue and the families."""

import argparse
import json
import logging
import shutil
import textwrap
from typing import Any

from simdrt import registry
from simdrt.checkpoints.sources import DEFAULT_MODEL
from simdrt.cli.terminal import printable
from simdrt.families.blocks.family import MODEL_TYPES, Family
from simdrt.hub import catalogue
from simdrt.model.inventory import Downloaded, downloaded
from simdrt.model.weight_cache import packed_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    logging.getLogger("simdrt").setLevel(logging.ERROR)  # notices are for those who run a model
    plugged = [each for each in registry.plugins() if isinstance(each, Family)]
    facts = {
        "default": DEFAULT_MODEL,
        "downloaded": [*map(_facts, downloaded())],
        "catalogue": [
            {"name": name, "bytes": entry.bytes, "is_downloaded": entry.find() is not None}
            for name, entry in catalogue.models().items()
        ],
        "families": [
            {
                "architecture": family.architecture,
                "model_types": family.model_types,
                "is_encoder": not family.is_causal,
                "is_plugin": registry.is_plugin(family),
            }
            for family in [*MODEL_TYPES.built_in(), *plugged]
            if not family.is_head
        ],
    }
    print(json.dumps(facts) if args.json else printable(_listing(facts)))


def _facts(model: Downloaded) -> dict[str, Any]:
    return {
        "name": model.name,
        "bytes": model.n_bytes,
        "packed_bytes": sum(packed_from(model.files).values()),
        "architecture": model.architecture,
        "task": model.task,
        "context_length": model.context_length,
        "path": str(model.path),
    }


def _listing(facts: dict[str, Any]) -> str:
    """A name ends its line, so that a narrow window keeps the columns."""
    here = [
        f"{_size(model['bytes'])}{_size(model['packed_bytes'])}  {model['task']:<8}  "
        + _quoted(model["name"])
        for model in facts["downloaded"]
    ]
    heading = f"{'files':>13}{'packed':>13}"
    sections = {
        "Downloaded": [heading, *here] if here else ["  nothing yet"],
        "In the catalogue": [
            f"{_size(each['bytes'])}  {each['name']}" for each in facts["catalogue"]
        ],
        "Families that write text, by config.json's model_type": _model_types(facts, False),
        "Families of encoders": _model_types(facts, True),
    }
    if plugged := [each["architecture"] for each in facts["families"] if each["is_plugin"]]:
        sections["From plug-ins, by GGUF's architecture"] = _wrapped(", ".join(plugged), "  ")
    closing = (
        "A model of these families may be a path, or a Hugging Face owner/repo, which downloads "
        f"on first use. The default is {facts['default']}"
    )
    blocks = [[*_wrapped(f"{title}:"), *lines] for title, lines in sections.items()]
    return "\n\n".join("\n".join(lines) for lines in [*blocks, _wrapped(closing)])


def megabytes(n_bytes: int) -> str:
    return f"{n_bytes / 1e6:,.1f} MB"


def _size(n_bytes: int) -> str:
    return f"{megabytes(n_bytes) if n_bytes else '-':>13}"


def _quoted(name: str) -> str:
    return f'"{name}"' if " " in name else name  # these quotes suit Windows' shells too


def _model_types(facts: dict[str, Any], is_encoder: bool) -> list[str]:
    chosen = (each["model_types"] for each in facts["families"] if each["is_encoder"] == is_encoder)
    return _wrapped(", ".join(sorted(set().union(*chosen))), "  ")


def _wrapped(text: str, indent: str = "") -> list[str]:
    width = max(shutil.get_terminal_size().columns - len(indent), 1)
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [indent + line for line in lines]
