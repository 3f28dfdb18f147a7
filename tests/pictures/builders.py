"""Tiny models that see, with random weights, and pictures to show them."""

import io
import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from simdrt.chat.turn import Turn
from simdrt.checkpoints.hugging_face import describe
from simdrt.checkpoints.tensors import ExpectedTensors
from simdrt.checkpoints.towers import tower_in_config
from simdrt.settings import Settings
from tests.families.configs import BASE, CONFIGS
from tests.families.random_models import random_values, random_weights

MARKERS = [
    *("<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>", "<|image|>", "<|image>"),
    *("<image|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
]
ID = MARKERS.index
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}<s>assistant:"
)
VISION = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "patch_size": 4}
SIGLIP = VISION | {"num_attention_heads": 3, "hidden_act": "gelu_pytorch_tanh"}
LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
GEMMA_4 = {
    "model_type": "gemma4",
    "image_token_id": ID("<|image|>"),
    "text_config": CONFIGS["gemma 4"],
    "vision_config": VISION
    | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 12}
    | {"position_embedding_size": 900, "use_clipped_linears": True},
}
QWEN_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.75, "mrope_section": [4, 3, 2]}

# Each one's config.json, its processor's settings, what its template writes, and where Hugging
# Face has its text model, its tower and what joins them.
SEEING = {
    "smolvlm": (
        {"model_type": "idefics3", "scale_factor": 2, "image_token_id": ID("<image>")}
        | {
            "text_config": BASE | {"model_type": "llama"},
            "vision_config": SIGLIP | {"image_size": 32},
        },
        LEVELS | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        "<image>",
        ("model.text_model.", "model.vision_model.", "model.connector."),
    ),
    "gemma 3": (
        {
            "model_type": "gemma3",
            "mm_tokens_per_image": 81,
            "image_token_index": ID("<image_soft_token>"),
        }
        | {"text_config": CONFIGS["gemma 3"] | {"sliding_window": 90}}
        | {"vision_config": SIGLIP | {"image_size": 72, "vision_use_head": False}},
        LEVELS | {"size": {"height": 72, "width": 72}, "image_seq_length": 81},
        "<start_of_image>",
        ("language_model.model.", "vision_tower.vision_model.", "multi_modal_projector."),
    ),
    "gemma 4": (
        GEMMA_4,
        {"max_soft_tokens": 70, "patch_size": 4},
        "<|image|>",
        ("model.language_model.", "model.vision_tower.", "model.embed_vision."),
    ),
    "gemma 4 that sees ahead": (
        GEMMA_4
        | {
            "vision_config": GEMMA_4["vision_config"]
            | {"use_clipped_linears": False, "standardize": True}
        }
        | {
            "text_config": CONFIGS["gemma 4 with keys as values"]
            | {"use_bidirectional_attention": "vision", "sliding_window": 300}
        },
        {"max_soft_tokens": 280, "patch_size": 4},
        "<|image|>",
        ("model.language_model.", "model.vision_tower.", "model.embed_vision."),
    ),
    "qwen3.5": (
        {"model_type": "qwen3_5", "image_token_id": ID("<|image_pad|>")}
        | {"vision_start_token_id": ID("<|vision_start|>"), "video_token_id": ID("<|video_pad|>")}
        | {
            "text_config": CONFIGS["qwen3.5"]
            | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
            | {"head_dim": 24, "rope_parameters": QWEN_ROPE | {"rope_theta": 50.0}}
        }
        | {
            "vision_config": {
                "hidden_size": 48,
                "intermediate_size": 70,
                "depth": 2,
                "num_heads": 3,
            }
            | {
                "patch_size": 4,
                "num_position_embeddings": 49,
                "out_hidden_size": CONFIGS["qwen3.5"]["hidden_size"],
            }
        },
        LEVELS | {"size": {"shortest_edge": 1024, "longest_edge": 9000}, "patch_size": 4},
        "<|vision_start|><|image_pad|><|vision_end|>",
        ("model.language_model.", "model.visual.", "model.visual."),
    ),
}
JOINING = "modality_projection", "mm_", "embedding_projection"


def tower_weights(config, processor, rng):
    text, expected = Settings(describe(config).settings), ExpectedTensors()
    tower_in_config(config, processor, expected, text, None)
    weights = {name: random_values(name, shape, rng) for name, shape in expected.shapes.items()}
    for name, values in [*weights.items()]:
        if "patch_embed" in name and values.ndim > 3:
            weights[name] = values / 4
        if name.endswith(".linear.weight") and config["vision_config"]["use_clipped_linears"]:
            for limit in "input_min", "input_max", "output_min", "output_max":
                size = rng.uniform(1, 2) * (-1 if limit.endswith("min") else 1)
                weights[name.replace("linear.weight", limit)] = np.array(size, np.float32)
    for name in ("std_bias", "std_scale") * config["vision_config"].get("standardize", False):
        weights[name] = random_values(name, (48,), rng)
    return weights


def save_seeing(folder, name):
    config, processor, marker, (text, tower, joining) = SEEING[name]
    config = config | {
        "tie_word_embeddings": config["text_config"].get("tie_word_embeddings", "gemma" in name)
    }
    weights = {
        text + key.removeprefix("model.") if key.startswith("model.") else key: values
        for key, values in random_weights(config).items()
    }
    for key, values in tower_weights(config, processor, np.random.default_rng(1)).items():
        weights[(joining if key.startswith(JOINING) else tower) + key] = values
        if "input_projection" in key:  # which llama.cpp's converter stores in float16
            values[:] = values.astype(np.float16)
    for key, values in weights.items():  # sharp attention would magnify each rounding
        if key.endswith("q_norm.weight") and "gemma 4" in name:
            values *= 0.2
        elif key.endswith("A_log"):  # and so would norming a state that has all but faded
            values -= 3
        elif (
            key.endswith("norm.weight") and name in ("gemma 3", "qwen3.5") and key.startswith(text)
        ):
            values -= not key.endswith("linear_attn.norm.weight")  # the others count from 1
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    pieces = [*MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{n}" for n in range(len(pieces), config["text_config"]["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", marker))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def noise(width=90, height=60, seed=0):
    """Smooth enough to survive being scaled."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def showing(*parts):
    """One message, of texts and pictures."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p}
        for p in parts
    ]
    return [{"role": "user", "content": content}]


def ids_and_logits(model, messages):
    """After each token of the prompt."""
    tokens, engine = Turn(model, messages, {}).prompt_ids, model.engine
    rows = [row.copy() for row in engine.feed_for_every_logit(engine.new_cache(), tokens)]
    return list(map(int, tokens)), np.array(rows)
