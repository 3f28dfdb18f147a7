"""The grammar of a whole reply, in llguidance's Lark."""

import json
import re
import time

from simdrt.constraints import forms, trial
from simdrt.generation.chat.dialect import ID_LENGTH
from simdrt.generation.chat.notations import QUOTE
from simdrt.generation.chat.plan import ReplyPlan
from simdrt.tokenizer.base import marker_pattern

TERMINALS = rf"""
TEXT: /(?s:.*)/
UNBRACED_TEXT: /[^{{](?s:.*)/
GAP: /\n{{1,2}}/
ID: /[a-zA-Z0-9]{{{ID_LENGTH}}}/
"""


def reply_grammar(plan: ReplyPlan) -> str:
    """Each schema stays a grammar of its own, so that its `$ref`s keep their root."""
    parts = _argument_grammars(plan) | ({"form": plan.form.lark} if plan.form else {})
    rules = [f"start: {_reasoning(plan)} ({_answer(plan)})", TERMINALS]
    rules += _call_rules(plan) if plan.tools else []
    named = [{"name": name, "lark_grammar": lark} for name, lark in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})


def _spelled(text: str, plan: ReplyPlan) -> str:
    parts = marker_pattern(plan.markers).split(text)
    return " ".join(
        f"<[{plan.markers[p]}]>" if p in plan.markers else forms.literal(p) for p in parts
    )


def _reasoning(plan: ReplyPlan) -> str:
    if not plan.reasoning:
        return ""
    rest = f"TEXT {_spelled(plan.reasoning.closing, plan)} GAP?"
    return rest if plan.is_reasoning else f"({_spelled(plan.reasoning.opening, plan)} {rest})?"


def _answer(plan: ReplyPlan) -> str:
    opening = _spelled(plan.style.opening, plan)
    if not plan.tools:
        return "@form" if plan.form else "TEXT"
    if plan.must_call:
        return f"{opening} calls"
    if plan.calls_come_alone:
        return f"{'@form' if plan.form else 'UNBRACED_TEXT?'} | {opening} calls"
    if plan.style.opening in plan.markers:
        return f"TEXT ({opening} calls)?"
    return "TEXT | text_to_opening calls"


def _call_rules(plan: ReplyPlan) -> list[str]:
    """`calls` is what follows the opening."""
    style, (before, between, after) = plan.style, plan.style.layout
    more = f"({_spelled(between, plan)} call)*" if between and plan.may_call_many else ""
    first = _spelled(before.removeprefix(style.opening), plan)
    calls = []
    for index, tool in enumerate(plan.tools):
        slots = {
            "$id": "ID",
            "$arguments": "arguments" if style.arguments.rules else f"@tool{index}",
        }
        parts = re.split(r"(\$id|\$arguments)", style.call.replace("$name", tool.name))
        calls.append(" ".join(slots.get(part) or _spelled(part, plan) for part in parts))
    return [
        f"calls: {first} call {more} {_spelled(after, plan)}",
        f"call: {' | '.join(calls)}",
        f"text_to_opening[lazy]: TEXT {forms.literal(style.opening)}",
        f"KEY: /{style.arguments.key}/",
        (style.arguments.rules or "").replace("$quote", _spelled(QUOTE, plan)),
    ]


def _argument_grammars(plan: ReplyPlan) -> dict[str, str]:
    """This also checks the schemas that only a validator will read."""
    grammars, deadline = {}, time.monotonic() + 2 * trial.MAX_SECONDS
    for index, tool in enumerate(plan.tools):
        try:
            if time.monotonic() > deadline:
                raise ValueError("the schemas up to here are too complex together")
            if plan.style.arguments.rules:
                forms.form_of("unenforced_schema", tool.schema)
                for key in json.loads(tool.schema).get("properties", ()):
                    if not re.fullmatch(plan.style.arguments.key, key):
                        raise ValueError(f"this model's calls cannot spell the parameter {key!r}")
            else:
                grammars[f"tool{index}"] = forms.form_of("json_schema", tool.schema).lark
        except ValueError as error:
            raise ValueError(f"tools: {tool.name}: {error}") from None
    return grammars
