"""SigLIP, a plain transformer over square tiles: in SmolVLM and Idefics 3, and in Gemma 3."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from simdrt import SimdrtError
from simdrt.families import TANH_GELUS, Attention, ConfigJson, Settings, Source, plus_one
from simdrt.families.towers import BILINEAR, LANCZOS, MAX_MERGE, Grid, Tower, TowerGraph
from simdrt.graph import Epilogue, Graph, Value

if TYPE_CHECKING:
    from PIL.Image import Image

LONGEST_EDGE = 4096
LAYER = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
TENSORS: dict[str, str | Source] = {
    **LAYER,
    "patch_embd": "embeddings.patch_embedding",
    "position_embd": "embeddings.position_embedding",
    "post_ln": "post_layernorm",
}


def layer(g: Graph, x: Value, heads: Attention, is_fused: bool = False) -> Value:
    q, k, v = heads.matrices(has_bias=True, is_fused=is_fused)
    mixed = heads.heads(g.layer_norm(x, "ln1"), q, k, v)
    x = g.add(x, g.linear(mixed, "attn_out", g.dim, has_bias=True))
    up = g.linear(g.layer_norm(x, "ln2"), "ffn_up", g.hidden_dim(), has_bias=True)
    return g.add(x, g.linear(g.combine(Epilogue.GELU, up), "ffn_down", g.dim, has_bias=True))


def require_tanh_gelu(vision: ConfigJson, key: str = "hidden_act") -> None:
    if vision.get(key, TANH_GELUS[0]) not in TANH_GELUS:
        vision.require({key: TANH_GELUS[0]})


class Siglip(Tower):
    layer_prefix = "encoder.layers"
    unused = r"^head\."  # which pools a whole picture, for SigLIP's own use
    usual_merge: int

    def __init__(self, settings: Settings, text: Settings, token_limit: int | None) -> None:
        super().__init__(settings, text, token_limit)
        self.size = settings.count("image_size", LONGEST_EDGE)
        self.merge = settings.count("projector.scale_factor", MAX_MERGE, self.usual_merge)
        self.side, self.most_tokens = (side := self.size // self.patch), (side // self.merge) ** 2
        if not side or side % self.merge:
            raise SimdrtError(f"impossible model shape: {side} patches in groups of {self.merge}")
        self.require_tokens(self.most_tokens, token_limit)

    def position_embeddings(self, table: np.ndarray, grid: Grid) -> np.ndarray:
        return table[grid.y * self.side + grid.x]

    def encoded(self, g: TowerGraph) -> Value:
        x = g.patches(g.patch_matrix("patch_embd.weight"), (self.side**2, g.dim))
        for each in g.layers():
            x = layer(each, x, Attention(each, has_rope=False))
        return g.layer_norm(x, "post_ln")


class Idefics3(Siglip):
    """A picture is scaled to a grid of tiles, and a last tile shows it whole."""

    projector, model_types, usual_merge = "idefics3", ("idefics3", "smolvlm"), 2
    marker = token = "<image>"
    usual_filter = LANCZOS
    tensors = {**TENSORS, "mm.model.fc": "modality_projection.proj"}
    defaults = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
    }

    def __init__(self, settings: Settings, text: Settings, token_limit: int | None) -> None:
        super().__init__(settings, text, token_limit)
        self.longest = settings.count("preproc_image_size", LONGEST_EDGE, self.size)
        if self.longest < self.patch * self.merge:
            raise SimdrtError(f"a longest edge of {self.longest} pixels would not fill one token")
        if token_limit:  # for a square picture's tiles, and the last
            n_across = math.isqrt(token_limit // self.most_tokens - 1)
            self.longest = min(self.longest, max(n_across, 1) * self.size)

    @staticmethod
    def translate(vision: ConfigJson, whole: ConfigJson, processor: ConfigJson) -> dict[str, Any]:
        require_tanh_gelu(vision)
        tile = {"longest_edge": vision["image_size"]}
        processor.require({"max_image_size": tile})
        return {
            "projector.scale_factor": whole.get("scale_factor"),
            "preproc_image_size": processor.typed("size", dict, tile).get("longest_edge"),
            "splits": processor.typed("do_image_splitting", bool, True),
        }

    def cut(self, picture: "Image") -> "list[str | Image]":
        size, edge, is_wide = (
            self.size,
            "<fake_token_around_image>",
            picture.width >= picture.height,
        )

        def scaled(picture: "Image", long: int, multiple: int) -> "Image":
            ratio = picture.width / picture.height
            short = int(long / ratio) if is_wide else int(long * ratio)
            short = max(1, -(-short // multiple) * multiple)
            return self.resized(picture, *((long, short) if is_wide else (short, long)))

        picture, parts = scaled(picture, self.longest, 2), list["str | Image"]()
        if self.settings.get("splits", True) and self.longest > size:
            is_wide = picture.width >= picture.height
            picture = scaled(picture, -(-max(picture.size) // size) * size, size)
            for row, top in enumerate(range(0, picture.height, size), 1):
                for column, left in enumerate(range(0, picture.width, size), 1):
                    tile = picture.crop((left, top, left + size, top + size))
                    parts += [f"{edge}<row_{row}_col_{column}>", tile]
                parts.append("\n")
            parts.append("\n")
        return [*parts, f"{edge}<global-img>", self.resized(picture, size, size), edge]

    def forward(self, g: TowerGraph) -> Value:
        return g.linear(g.joined(self.encoded(g), self.merge), "mm.model.fc", g.vocab_size)


class Gemma3(Siglip):
    """A picture is squeezed into one tile."""

    projector, model_types, usual_merge = "gemma3", ("gemma3",), 4
    marker, token, sees_ahead = "<start_of_image>", "<image_soft_token>", True
    usual_filter = BILINEAR
    tensors = {
        **TENSORS,
        "mm.soft_emb_norm": Source("mm_soft_emb_norm", plus_one),
        "mm.input_projection.weight": "mm_input_projection_weight",
    }
    defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
    }

    def __init__(self, settings: Settings, text: Settings, token_limit: int | None) -> None:
        super().__init__(settings, text, token_limit)
        self.scale = text["embedding_length"] ** 0.5

    @staticmethod
    def translate(vision: ConfigJson, whole: ConfigJson, processor: ConfigJson) -> dict[str, Any]:
        require_tanh_gelu(vision)
        processor.require({"do_pan_and_scan": False})
        side = vision.positive("image_size") // vision.positive("patch_size")
        n_across = math.isqrt(whole.count("mm_tokens_per_image", 2**16, 256))
        return {"projector.scale_factor": side // n_across}

    def cut(self, picture: "Image") -> "list[str | Image]":
        tile = self.resized(picture, self.size, self.size)
        return ["\n\n<start_of_image>", tile, "<end_of_image>\n\n"]

    def forward(self, g: TowerGraph) -> Value:
        x = g.rms_norm(g.averaged(self.encoded(g)), "mm.soft_emb_norm")
        stored = g.matrix("mm.input_projection", g.dim, g.vocab_size)
        turned = stored.matrix._replace(tensor=stored.matrix.tensor.transposed())
        return g.project(x, stored._replace(matrix=turned))


TOWERS = Idefics3, Gemma3
