"""Replies in the harmony format: a run of messages, each with a header that says what it is.

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant      and then one of these:
    <|channel|>final<|message|>ANSWER
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS

A message of commentary that is addressed to no tool is for the user, and may lead to a call.
"""

import re
from collections.abc import Sequence

from simdrt.chat.dialect import CHANNEL, END, MESSAGE, START, Message
from simdrt.chat.reply import ReplyPlan, ReplyReader
from simdrt.chat.tools import NAME
from simdrt.generation.output import FinishReason, Piece, TokenLogprob
from simdrt.tokenizer.base import Tokenizer

THINKING, ANSWERING = f"{CHANNEL}analysis", f"{CHANNEL}final"
RECIPIENT = re.compile(rf"to=functions\.({NAME})")
NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it has three


class ChannelReader(ReplyReader):
    """It reads the headers, and leaves each message's text to the usual reader."""

    def __init__(
        self, tokenizer: Tokenizer, plan: ReplyPlan, stops: Sequence[str], salt: str
    ) -> None:
        super().__init__(tokenizer, plan, stops, salt)
        self._marks = {plan.markers[tag]: tag for tag in (START, CHANNEL, MESSAGE, END)}
        self._header = None if plan.is_answering else ""  # None within a message's text
        self._is_final = plan.is_answering

    def add(self, token: int, logprob: TokenLogprob | None = None) -> Piece:
        mark = self._marks.get(token)
        if self._header is None and not mark:
            return super().add(token, logprob)
        piece, text = Piece("", token, logprob), self._decoder.add(token)
        if self._header is None:
            self.has_stopped = self._is_final or self._is_calling  # nothing may follow those
            self._header, self._is_reasoning = text, False
        elif mark == MESSAGE:
            self._begin(self._header, piece)
            self._header = None
        else:
            self._header += text
        return piece

    def finish(self, reason: FinishReason) -> Piece:
        """If no header ever came, what it wrote is the answer."""
        first = Piece("", None)
        if self._header and not re.search(r"<\||^ to\b", self._header):
            self._add_text(self._header, first)
        last = super().finish(reason)
        last.text = first.text + last.text
        return last

    def _begin(self, header: str, piece: Piece) -> None:
        style, recipient = self._plan.style, RECIPIENT.search(header)
        self._is_final = ANSWERING in header
        if recipient and self._plan.tools:
            head = style.call.replace("$name", recipient[1]).removesuffix("$arguments")
            self._is_calling = True
            self._parser.add(style.layout[0] + head)
            piece.call_parts = self._parser.parts()
        elif THINKING in header or "to=" in header:  # a call of no tool of ours is no answer
            self._is_reasoning = True
            self._think("\n\n", piece)
        elif self._text:
            self._add_text("\n\n", piece)


def is_reasoning(tokenizer: Tokenizer, markers: dict[str, int], reply: Sequence[int]) -> bool:
    """Whether the reply so far ends inside a message of analysis."""
    ends = markers[START], markers[END]
    start = next((at for at in range(len(reply), 0, -1) if reply[at - 1] in ends), 0)
    if markers[MESSAGE] not in reply[start:]:
        return False
    header = tokenizer.decode(reply[start : reply.index(markers[MESSAGE], start)], special=True)
    return THINKING in header and "to=" not in header


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """The template writes only a message's first call, and gives a result to the latest call.

    It also has one place for what comes before a call, be that reasoning or text.
    """
    out, waiting, said = list[Message](), list[Message](), ""

    def write(call: Message) -> None:
        nonlocal said
        out.append({"role": "assistant", "content": said, "tool_calls": [call]})
        said = ""

    for message in messages:
        if message["role"] == "tool" and waiting:
            ids, id = [call["id"] for call in waiting], message.get("tool_call_id")
            write(waiting.pop(ids.index(id) if id in ids else 0))
        while message["role"] != "tool" and waiting:
            write(waiting.pop(0))
        if calls := message.get("tool_calls"):
            parts = message.get("reasoning_content"), message["content"]
            waiting, said = [*calls], "\n\n".join(filter(None, parts))
        else:
            out.append(message)
    for call in waiting:
        write(call)
    return out
