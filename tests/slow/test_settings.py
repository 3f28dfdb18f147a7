"""One setting of config.json at a time: it is refused, or gives the logits of `transformers`."""

import json

import pytest

import simdrt
from tests.families.configs import BASE, CONFIGS, FULL, SLIDING, YARN
from tests.families.random_models import random_tokens
from tests.slow.references import largest_error, logits_of, random_model, save

TOKENS = random_tokens(90)
MODELS = CONFIGS | {name: BASE | {"model_type": name} for name in ("llama", "mistral", "qwen3")}
LINEAR = {"rope_type": "linear", "factor": 3.0}
CHANGES = [
    {"rope_theta": 77.0},
    {"rope_parameters": None, "rope_scaling": None},
    {"rope_parameters": None, "rope_scaling": LINEAR},
    {"rope_parameters": None, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    {"rope_scaling": None, "rope_parameters": YARN | {"rope_theta": 77.0}},
    {"rope_scaling": YARN, "original_max_position_embeddings": 30},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": None},
    {"partial_rotary_factor": 0.5},
    {"sliding_window": 9},
    {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1},
    {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "sliding_window": 9},
    {"rms_norm_eps": 0.1},
    {"norm_eps": 0.1},
    {"attention_bias": True, "mlp_bias": True},
    {"tie_word_embeddings": True},
    {"hidden_act": "relu"},
    {"is_causal": False},
    {"final_logit_softcapping": 1.0},
    {"attention_multiplier": None, "query_pre_attn_scalar": None, "head_dim": 16},
]
# simdrt does what these say, and that family's class in `transformers` ignores them.
IGNORED = {"lfm2": "rms_norm_eps", "mistral": "layer_types", "ministral 3": "layer_types"}


@pytest.mark.parametrize("name", MODELS)
def test_a_setting_is_honoured_or_refused(name, tmp_path):
    wrong, n_honoured = [], 0
    for change in (each for each in CHANGES if IGNORED.get(name) not in each):
        config = {k: value for k, value in (MODELS[name] | change).items() if value is not None}
        try:
            logits_of(theirs := random_model(config), TOKENS)
        except Exception:  # it has no meaning for this family
            continue
        (save(theirs, tmp_path) / "config.json").write_text(json.dumps(config))
        try:
            ours = simdrt.load(tmp_path, progress=False)
        except simdrt.SimdrtError:
            continue
        n_honoured += 1
        wrong += [change] * (largest_error(ours, theirs, TOKENS) > 2e-3)
    assert not wrong and n_honoured > 5
