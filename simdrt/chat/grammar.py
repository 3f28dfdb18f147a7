"""The grammar of a whole reply, in llguidance's Lark."""

import json
import re

from simdrt.chat.dialect import CHANNEL, CONSTRAIN, END, ID_LENGTH, MESSAGE, START, Reasoning
from simdrt.chat.notations import QUOTE
from simdrt.chat.reply import ReplyPlan
from simdrt.constraints.lark import joined, literal
from simdrt.constraints.schema_grammar import QUOTE_RULE
from simdrt.tokenizer.codec import marker_pattern

TERMINALS = rf"""
TEXT: /(?s:.*)/
GAP: /\n{{1,2}}/
ID: /[a-zA-Z0-9]{{{ID_LENGTH}}}/
"""


def reply_grammar(plan: ReplyPlan) -> str:
    """A form may be the user's own grammar, so it keeps its names to itself."""
    rules = [*(_channel_rules if plan.has_channels else _rules)(plan), TERMINALS]
    if plan.tools:
        forms = {
            f"tool{n}": tool.form(plan.style.notation).lark for n, tool in enumerate(plan.tools)
        }
        rules += f"{QUOTE_RULE}: {_spelled(QUOTE, plan)}", joined(forms)
    form = [{"name": "form", "lark_grammar": plan.form.lark}] if plan.form else []
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *form]})


def _spelled(text: str, plan: ReplyPlan) -> str:
    parts = marker_pattern(plan.markers).split(text)
    return " ".join(f"<[{plan.markers[p]}]>" if p in plan.markers else literal(p) for p in parts)


def _rules(plan: ReplyPlan) -> list[str]:
    rules = [f"start: {_start(plan)}", f"answer: {_answer(plan)}"]
    return rules + _call_rules(plan) if plan.tools else rules


def _start(plan: ReplyPlan) -> str:
    if plan.reasoning and plan.is_reasoning:
        return _after_opening(plan.reasoning, plan)
    gap = "" if plan.form or plan.must_call else "GAP?"
    options = (
        f"{gap} {_spelled(r.opening, plan)} {_after_opening(r, plan)}" for r in plan.reasonings
    )
    return " | ".join(["answer", *options])


def _after_opening(reasoning: Reasoning, plan: ReplyPlan) -> str:
    """A call ends the reasoning too: models often forget to close it first."""
    closed = f"TEXT {_spelled(reasoning.closing, plan)} GAP? answer"
    return f"({closed} | {_text_to_calls(plan)})" if plan.tools and plan.style.opening else closed


def _text_to_calls(plan: ReplyPlan) -> str:
    if plan.style.opening in plan.markers:
        return f"TEXT {_spelled(plan.style.opening, plan)} calls"
    return "text_to_opening calls"


def _answer(plan: ReplyPlan) -> str:
    opening = _spelled(plan.style.opening, plan)
    if not plan.tools:
        return "@form" if plan.form else "TEXT"
    if plan.must_call:
        return f"{opening} calls"
    if plan.calls_come_alone:
        return f"{'@form' if plan.form else 'NO_CALL?'} | {opening} calls"
    return f"TEXT | {_text_to_calls(plan)}"


def _call_rules(plan: ReplyPlan) -> list[str]:
    """`calls` is what follows the opening."""
    style, (before, between, after) = plan.style, plan.style.layout
    more = f"({_spelled(between, plan)} call)*" if between and plan.may_call_many else ""
    first = _spelled(before.removeprefix(style.opening), plan)
    calls = []
    for index, tool in enumerate(plan.tools):
        slots = {"$id": "ID", "$arguments": f"tool{index}"}
        parts = re.split(r"(\$id|\$arguments)", style.call.replace("$name", tool.name))
        calls.append(" ".join(slots.get(part) or _spelled(part, plan) for part in parts))
    return [
        f"calls: {first} call {more} {_spelled(after, plan)}",
        f"call: {' | '.join(calls)}",
        f"text_to_opening[lazy]: TEXT {literal(style.opening)}",
        f"NO_CALL: TEXT & ~(({' | '.join(map(literal, plan.call_starts))}) TEXT)",
    ]


def _channel_rules(plan: ReplyPlan) -> list[str]:
    """A call's recipient may stand on either side of its channel."""

    def spelled(text: str) -> str:
        return _spelled(text, plan)

    answer = "@form" if plan.form else "TEXT"
    if plan.is_answering:
        return [f"start: {answer}"]
    message, gap = spelled(MESSAGE), spelled(f"{END}{START}assistant")
    analysis, commentary = spelled(f"{CHANNEL}analysis"), spelled(f"{CHANNEL}commentary")
    endings = ["final"] * (not plan.must_call)
    for index, tool in enumerate(plan.tools):
        to = literal(f" to=functions.{tool.name}")
        endings.append(f"(({commentary} | {analysis}) {to} | {to} {commentary}) json tool{index}")
    preamble = (
        "" if plan.form or plan.must_call else f"| {commentary} {message} TEXT ({gap} ending)?"
    )
    return [
        f"start: {f'({analysis} {message} TEXT {gap})?' if plan.reasoning else ''} said",
        f"said: ending {preamble}",
        f"ending: {' | '.join(endings)}",
        f"final: {spelled(f'{CHANNEL}final')} {'json' if plan.form else message} {answer}",
        f'json: (" json" | " "? {spelled(f"{CONSTRAIN}json")})? {message}',
    ]
