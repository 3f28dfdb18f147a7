"""Draft heads against `transformers`, on random weights.

It has Gemma 4's assistant. Qwen3.5's head is put together from its layers, as llama.cpp and SGLang
have it: the hidden state is the one after the final norm, and comes second.
"""

import copy
import re
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import simdrt
from simdrt.engine import shortlist
from simdrt.engine.kv_cache import N_VECTORS
from simdrt.files.gguf import read_gguf
from simdrt.generation.drafts import DraftSource, ModelDraft
from simdrt.quantization.quantize import quantize
from tests.families.configs import CONFIGS, FULL
from tests.families.heads import assistant_config, keep_floats
from tests.families.random_models import random_tokens
from tests.slow.references import random_model, save, scramble, torch, transformers
from tests.slow.test_converter import CONVERT, LLAMA_CPP

TOLERANCE = 2e-3


class QwenHead(torch.nn.Module):
    """Its parameters have a checkpoint's names, less `mtp.`."""

    def __init__(self, config):
        super().__init__()
        self.config = config = copy.deepcopy(config)
        config.num_hidden_layers, config.layer_types = 1, [FULL]
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        self._body = [body := transformers.AutoModel.from_config(config, **options)]
        self.layers, self.norm = body.layers, body.norm
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = map(copy.deepcopy, [body.norm] * 2)
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def forward(self, embedded, hidden):
        both = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        x = self.fc(torch.cat(both, -1))
        return self._body[0](inputs_embeds=x, use_cache=False).last_hidden_state


class Qwen:
    def __init__(self, folder, name="qwen3.5", **changes):
        self.model = random_model(CONFIGS[name] | changes)
        self.head = scramble(QwenHead(self.model.config))
        self.folder, self.draft = save(self.model, folder / "model"), None
        tensors = {f"mtp.{name}": each.numpy() for name, each in self.head.state_dict().items()}
        path = self.folder / "model.safetensors"
        save_file(load_file(path) | tensors, path, {"format": "pt"})

    @torch.no_grad()
    def drafts(self, tokens, count, first=0):
        """Each draft's logits. The head sees the hidden states from `first` on."""
        model, tokens = self.model, list(tokens)
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for _ in range(count):
            embedded = model.model.embed_tokens(torch.tensor([tokens[first + 1 :]]))
            last = self.head(embedded, hidden[:, first:])[:, -1:]
            yield (logits := model.lm_head(last)[0, 0].numpy())
            hidden, tokens = torch.cat([hidden, last], 1), [*tokens, int(logits.argmax())]


class Gemma:
    def __init__(self, folder, name="gemma 4", inner="gemma4_text", **changes):
        self.model = random_model(CONFIGS[name])
        self.head = random_model(assistant_config(CONFIGS[name], model_type=inner) | changes)
        self.folder, self.draft = save(self.model, folder / "model"), folder / "assistant"
        save(self.head, self.draft)

    @torch.no_grad()
    def drafts(self, tokens, count, first=0):
        model, window = self.model.model, self.model.config.sliding_window
        out = model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        hidden, keys, token = out.last_hidden_state[:, -1:], dict(out.shared_kv_states), tokens[-1]
        # The window ends at the new token, which has no key yet. So it does in llama.cpp.
        keys["sliding_attention"] = [each[:, :, 1 - window :] for each in keys["sliding_attention"]]
        for _ in range(count):
            out = self.head(
                inputs_embeds=torch.cat([model.embed_tokens(torch.tensor([[token]])), hidden], -1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=keys,
            )
            yield (logits := out.logits[0, 0].numpy())
            hidden, token = out.last_hidden_state, int(logits.argmax())


CASES = {
    "qwen3.5": Qwen,
    "qwen3.5, tied": partial(Qwen, tie_word_embeddings=True),
    "qwen3.5 moe": partial(Qwen, name="qwen3.5 moe"),
    "gemma 4": Gemma,
    "gemma 4 with keys as values, untied": partial(
        Gemma, name="gemma 4 with keys as values", tie_word_embeddings=False
    ),
    "gemma 4, unified": partial(
        Gemma, inner="gemma4_unified_text", model_type="gemma4_unified_assistant"
    ),
}


@pytest.fixture
def largest_error(eager, monkeypatch):
    """Over the logits of each draft's last token, in a real generation with its rejections."""
    keep_floats(monkeypatch)
    monkeypatch.setattr(shortlist, "COMMON_COST", 1)
    monkeypatch.setattr(DraftSource, "chance", 0.99)
    monkeypatch.setattr(DraftSource, "score", lambda *_: None)
    write, end, seen = DraftSource.write, ModelDraft.end, []

    def three_tokens(source, drafts, most, least_hope, unit):
        return write(source, drafts, min(most, 3), 0, unit)

    def noted(draft, count):
        end(draft, count)
        if count > 1:  # then the last pass had one row
            seen.append((list(draft.text), count, draft.source.engine._token_logits.copy()))

    monkeypatch.setattr(DraftSource, "write", three_tokens)
    monkeypatch.setattr(ModelDraft, "end", noted)

    def measure(theirs, path, draft, n_prompt):
        ours, errors = eager(simdrt.load(path, tokenizer=theirs.folder, progress=False)), []
        assert draft or ours.prepare_drafts() == "its draft head"
        seen.clear()
        options = {"max_tokens": 7, "temperature": 0, "ignore_eos": True}
        ours.generate(random_tokens(n_prompt), draft=draft, **options)
        for text, count, logits in seen:
            *_, expected = theirs.drafts(text, count, first=max(0, n_prompt - N_VECTORS))
            assert expected.std() > 0.3  # or a small error would prove nothing
            errors.append(np.abs(logits - expected).max())
        assert len(errors) > 1
        return max(errors)

    return measure


@pytest.mark.parametrize("name", CASES)
def test_drafts_from_a_folder_and_from_our_gguf(name, tmp_path, largest_error):
    theirs, path, draft = CASES[name](tmp_path), tmp_path / "m.gguf", None
    quantize(theirs.folder, path, format="f32", progress=False)
    if theirs.draft:
        quantize(theirs.draft, draft := tmp_path / "draft.gguf", format="f32", progress=False)
    errors = [
        largest_error(theirs, theirs.folder, theirs.draft, n_prompt=126),  # into a new page
        largest_error(theirs, path, draft, n_prompt=330),  # longer than a head sees
    ]
    print(f"{name}: {max(errors):.1e}")
    assert max(errors) < TOLERANCE


def test_an_assistants_clusters_only_choose_among_the_same_logits(tmp_path, largest_error):
    theirs = Gemma(
        tmp_path, use_ordered_embeddings=True, num_centroids=7, centroid_intermediate_top_k=7
    )
    order = torch.randperm(301, generator=torch.Generator().manual_seed(0))
    theirs.head.masked_embedding.token_ordering[:] = order
    assert largest_error(theirs, theirs.folder, save(theirs.head, theirs.draft), 20) < TOLERANCE


@pytest.mark.skipif(not LLAMA_CPP, reason="needs SIMDRT_LLAMA_CPP")
@pytest.mark.parametrize("name", ["qwen3.5", "gemma 4"])
def test_llama_cpps_converter_writes_what_we_do(name, tmp_path, largest_error, python):
    theirs, path, ours = CASES[name](tmp_path), tmp_path / "m.gguf", tmp_path / "ours.gguf"
    folder = theirs.draft or theirs.folder
    done = python("-c", CONVERT, LLAMA_CPP, folder, "--outtype", "f32", "--outfile", path)
    assert done.returncode == 0, done.stderr[-1000:]
    files = (theirs.folder, path) if theirs.draft else (path, None)
    assert largest_error(theirs, *files, n_prompt=100) < TOLERANCE

    quantize(folder, ours, format="f32", progress=False)
    expected, written = read_gguf(path), read_gguf(ours)
    prefix = "" if theirs.draft else "blk.5."  # it joins some of the other layers' matrices
    shapes = [
        {name: entry.shape for name, entry in file.entries.items() if name.startswith(prefix)}
        for file in (expected, written)
    ]
    assert shapes[0] == shapes[1] and len(shapes[0]) > 10
    keys = [key for key in expected.settings if re.search("block_count|nextn|_layers$|_out$", key)]
    assert len(keys) > 2 and all(written.settings[key] == expected.settings[key] for key in keys)
