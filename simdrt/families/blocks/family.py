"""What a family provides, how that makes a checkpoint, and where one is found by name."""

import contextlib
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from simdrt.errors import SimdrtError
from simdrt.families.blocks.attention import ROPE_KEYS, longest_context
from simdrt.families.blocks.translation import BIAS_SWITCHES, USUAL_TENSORS, ConfigJson, Sources
from simdrt.graph.builder import Checkpoint, Graph
from simdrt.graph.tensors import Tensors
from simdrt.graph.values import LIMITS, Cached, Config, State, Value
from simdrt.registry import Registry, blaming, is_plugin
from simdrt.settings import Settings

POOLING_KEY, HEAD_LAYERS_KEY = "pooling_type", "nextn_predict_layers"
NONE: Mapping[str, Any] = MappingProxyType({})

# GGUF's settings that could change the logits, and those of them that only some layers would read.
CONSEQUENTIAL = re.compile(
    r"^(attention|rope|expert)[._]|_scale$|capping$|_guidance$|_delay_tokens$"
    r"|^classifier\.(pooling_type|activation)"
)
HARMLESS = rf"{ROPE_KEYS}|_swa$|\.layer_norm_|\.sliding_window(_pattern)?$|_length$"


class Family(NamedTuple):
    architecture: str  # GGUF's name
    model_types: tuple[str, ...]  # Hugging Face's
    forward: Callable[[Graph], Value]  # writes the pass, and returns the logits
    gguf_defaults: Mapping[str, Any] = NONE  # for settings that llama.cpp has built in

    # The rest is how to read Hugging Face's files.
    settings: Callable[[ConfigJson], dict[str, Any]] = lambda config: {}  # beyond the usual ones
    defaults: Mapping[str, Any] = NONE  # for what config.json may leave out
    nullable: tuple[str, ...] = ("sliding_window",)  # where a null means none, and not the default
    aliases: Mapping[str, str] = NONE  # its own names for the usual settings
    activation: tuple[str, ...] = "hidden_act", "silu", "swish"  # the setting, and its spellings
    tensors: Mapping[str, Sources] = USUAL_TENSORS
    switches: Mapping[str, tuple[str, ...]] = BIAS_SWITCHES  # settings that add tensors to a layer
    layer_prefix: str = "layers"  # or none, where `tensors` has whole names
    unused: str = r"\.inv_freq$"  # a pattern for the settings and tensors that change nothing

    head: "Family | None" = None  # of the draft head that a file may hold, as one more layer
    is_head: bool = False  # its pass starts with `Graph.head_inputs`
    # In a sequence classifier, from a text's pooled row to the input of its last matrix.
    pooler: Callable[[Graph, Value], Value] = lambda g, x: x

    @property
    def is_causal(self) -> bool:
        """Only such a family can write text."""
        return bool(self.gguf_defaults.get("attention.causal", True))

    def translate(self, config: ConfigJson) -> dict[str, Any]:
        """To GGUF's settings."""
        usual = config.usual_settings()
        with self._blaming():
            return usual | self.settings(config)

    def trace(self, values: Mapping[str, Any], tensors: Tensors) -> Checkpoint:
        """Runs `forward` on a model's settings, by GGUF's keys. This reads no weights.

        If they name a pooling, that takes the classifier's place.
        """
        settings = Settings({**self.gguf_defaults, **values})
        settings.require({"attention.causal": self.is_causal})
        with self._blaming():
            if pooling := settings.get(POOLING_KEY):
                from simdrt.families.blocks.pooling import encoder_graph

                g, pooling = encoder_graph(self.forward, self.pooler, settings, tensors, pooling)
            else:
                logits = self.forward(g := Graph(settings, tensors))
                is_last = g.operations and logits in g.operations[-1].writes
                if not is_last or logits.width != g.vocab_size:
                    raise ValueError("the pass must end with the logits, and return them")
        layers = [v for each in g.operations for v in each.writes if isinstance(v, Cached)]
        has_state = any(isinstance(v, State) for each in g.operations for v in each.writes)
        if not layers and (pooling or not has_state):
            raise SimdrtError("impossible model shape: it has no attention layer")
        if not self.is_head:  # whose guesses change no answer
            settings.refuse_unread(CONSEQUENTIAL, HARMLESS + r"|^attention\." * (not layers))
        config, longest = _config_of(g, layers), longest_context(settings)
        if not any(each.rope.frequencies for each in layers):  # a table of positions has an end
            longest = config.context_length
        parts = config, longest, g.operations, g.weights, pooling, self.is_causal, self.is_head
        checkpoint = Checkpoint(self.architecture, {**values}, *parts)
        # Frequencies for a long context give other logits, so they must be asked for.
        trained = [each.rope.trained_context for each in layers if each.rope.long_frequencies]
        return checkpoint.with_context(min([config.context_length, *trained]))

    def _blaming(self) -> contextlib.AbstractContextManager[None]:
        if is_plugin(ARCHITECTURES.get(self.architecture)):
            return blaming(f"the family {self.architecture}")
        return contextlib.nullcontext()


def _config_of(g: Graph, layers: list[Cached]) -> Config:
    """If the first attention layer has no MLP, `hidden_dim` is that of the first layer with one."""
    keys = "feed_forward_length", "expert_feed_forward_length"
    widths = (v.settings.count(key, LIMITS["hidden_dim"], 0) for v in g.layers() for key in keys)
    if layers:
        config = layers[0].config
        return replace(config, hidden_dim=config.hidden_dim or next(filter(None, widths), 0))
    return Config(
        dim=g.dim,
        hidden_dim=next(filter(None, widths), 0),
        n_layers=g.n_layers,
        n_heads=0,
        n_kv_heads=0,
        head_dim=0,
        vocab_size=g.vocab_size,
        context_length=g.settings.positive("context_length"),
        norm_epsilon=g.epsilon,
    )


Tracer = Callable[[Family, Mapping[str, Any], Tensors], Checkpoint]  # `trace`, or an adapter's


class _Families(Registry[Family]):
    """Each file beside this folder lists its own in `FAMILIES`, and nothing else knows of it."""

    name_rule = r"[\w.-]+", "letters, digits, _, . and -"

    def built_in(self, likely_name: str = "") -> Iterator[Family]:
        for file in sorted(_FILES, key=lambda file: not likely_name.startswith(file)):
            yield from importlib.import_module(f"simdrt.families.{file}").FAMILIES

    def find(self, name: str) -> Family:
        if family := self.get(name):
            return family
        known = ", ".join(sorted(self))
        raise SimdrtError(f"{self.label} {name!r} is not supported; simdrt runs {known}")


def _model_types(family: Family) -> tuple[str, ...]:
    if isinstance(names := family.model_types, str):
        raise TypeError(f"model_types must be a tuple of names, such as ({names!r},)")
    return names


_FILES = [each.name for each in pkgutil.iter_modules([Path(__file__).parents[1]]) if not each.ispkg]
MODEL_TYPES = _Families("model_type", Family, names=_model_types)
ARCHITECTURES = _Families("architecture", Family, names=lambda family: [family.architecture])
