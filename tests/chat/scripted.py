"""A model that says what a test tells it to, as far as its grammar lets it."""

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import simdrt
from simdrt.chat.dialect import markers_of
from simdrt.generation.generator import Generator
from simdrt.generation.sampler import Sampler
from simdrt.tokenizer.hugging_face import HuggingFaceCodec
from tests.builders import TinyLlama

CONTROL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|tool_call|>", "<|end_of_role|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|start_header_id|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>"),
]
WHOLE = "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"
MERGED = '{"', '":', '",', '"}', "}}", ">Ċ", "ĊĊ", "><", '>{"', "),"  # which cross a style's parts
END = 1


def tiny_talker(folder):
    path = TinyLlama(max_position_embeddings=8000).save_llama2c(folder / "talker.bin")
    return simdrt.load(path, progress=False)


def with_template(model, template, whole=WHOLE, control=CONTROL):
    """The same weights, with a vocabulary that has every style's markers."""
    pieces = [*control, *sorted(pre_tokenizers.ByteLevel.alphabet()), *MERGED]
    inner = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    inner.add_special_tokens(control)
    inner.add_tokens([AddedToken(tag, normalized=False) for tag in whole])
    tokenizer = simdrt.Tokenizer(
        codec=HuggingFaceCodec(None, inner),
        bos_id=0,
        end_ids=(END,),
        chat_template=template,
        n_rows=model.config.vocab_size,
    )
    other = model.with_engine(model.engine)
    Generator.__init__(other, model.engine, tokenizer, {END}, None, markers_of)
    return other


class Script:
    """Takes the longest token that goes on with its text. With none allowed, the model chooses.

    Any token with a bias counts as banned.
    """

    def __init__(self, monkeypatch):
        self.text, choose = None, Sampler.choose

        def scripted(sampler, logits, history):
            if self.text is not None:
                said = b"".join(map(self._piece, history[sampler._n_prompt :]))
                rest = self.text.removeprefix(said) if self.text.startswith(said) else b"\xff"
                allowed = {*np.flatnonzero(logits > -np.inf).tolist()} - {*sampler._biased}
                fitting = [t for t in allowed if self._piece(t) and rest.startswith(self._piece(t))]
                if fitting := fitting if rest else {END} & allowed:
                    return max(fitting, key=lambda token: len(self._piece(token)))
            return choose(sampler, logits, history)

        monkeypatch.setattr(Sampler, "choose", scripted)

    def set(self, model, text):
        tokenizer, self.text = model.tokenizer, text.encode()
        self._piece = lambda token: (
            tokenizer.codec.piece(token) if token < tokenizer.vocab_size else b""
        )

    def chat(self, model, text, messages=None, **options):
        """The reply, which must be what a stream gives too."""
        self.set(model, text)
        messages, options = messages or QUESTION, {"seed": 1, "max_tokens": 400} | options
        reply, pieces = (
            model.chat(messages, **options),
            list(model.stream_chat(messages, **options)),
        )
        assert reply.text == "".join(piece.text for piece in pieces)
        assert reply.message == pieces[-1].message
        return reply


QUESTION = [{"role": "user", "content": "Hi"}]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PLAIN = TURNS + OPENING


def with_tools(sign):
    """A template that lists tools, and has no place for calls."""
    return "{% if tools %}{{ tools|tojson }}" + sign + "{% endif %}" + PLAIN


HERMES = with_tools('<tool_call>\n{"name"')


def weather(city: str, days: int = 1, more: dict | None = None):
    """The forecast."""


def weather_now():
    pass


TOOLS = [weather, weather_now]
