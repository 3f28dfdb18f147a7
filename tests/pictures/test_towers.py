"""A tower is found in its files as people have them, or refused by name. No kernel runs here."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from simdrt import SimdrtError
from simdrt.checkpoints.sources import open_model
from simdrt.checkpoints.tensors import ExpectedTensors
from simdrt.checkpoints.towers import mmproj_for, open_tower
from tests.builders import TinyLlama
from tests.checkpoints.quantized_folders import quantize_folder
from tests.pictures.builders import SEEING, save_seeing


def tower_in(path, mmproj=None):
    return open_tower(open_model(path, False), str(path), mmproj, None, False)


def assert_same_weights(ours, expected):
    assert ours.weights.keys() == expected.weights.keys()
    for name, weight in ours.weights.items():
        assert np.array_equal(
            weight.stored.as_float32(), expected.weights[name].stored.as_float32()
        )


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda name: shutil.copytree(folder_of(name), tmp_path / "copy")


@pytest.mark.parametrize("n_repeats", [1, 3])
def test_a_fine_tune_with_nested_prefixes(n_repeats, folder_of, copy_of):
    def nested(name):
        name = name.replace("language_model.", "language_model." * n_repeats)
        return name.replace("visual.", "language_model.visual.")

    usual, folder = folder_of("qwen3.5"), copy_of("qwen3.5")
    weights = load_file(usual / "model.safetensors")
    save_file({nested(name): each for name, each in weights.items()}, folder / "model.safetensors")
    assert_same_weights(*(open_model(each, False).checkpoint for each in (folder, usual)))
    assert_same_weights(tower_in(folder).checkpoint, tower_in(usual).checkpoint)


def test_a_quantised_tower(tmp_path, monkeypatch):
    config, *rest = SEEING["smolvlm"]
    vision = config["vision_config"] | {"hidden_size": 96}
    monkeypatch.setitem(SEEING, "smolvlm", (config | {"vision_config": vision}, *rest))
    weights = load_file(save_seeing(tmp_path, "smolvlm") / "model.safetensors")
    name = "model.vision_model.encoder.layers.0.self_attn.q_proj.weight"
    own = {name: weights.pop(name)}
    quantize_folder(tmp_path, "float-quantized", own, lambda tensors: tensors.update(weights))
    stored = tower_in(tmp_path).checkpoint.weights["0.q"].stored
    assert stored.format == "fp8-32" and np.array_equal(stored.as_float32(), own[name])


def test_a_folder_that_was_saved_without_its_tower(folder_of, copy_of):
    weights, folder = load_file(folder_of("qwen3.5") / "model.safetensors"), copy_of("qwen3.5")
    save_file({n: w for n, w in weights.items() if "visual" not in n}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="saved without the vision tower"):
        tower_in(folder)


def with_processor(folder, changes):
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | changes))
    return folder


def test_one_number_for_all_colours_and_a_whole_one_with_a_point(copy_of):
    changes = {"image_mean": 0.5, "image_std": 0.25, "resample": 1.0}
    folder = with_processor(copy_of("smolvlm"), changes)
    assert tower_in(folder).tower.levels()[[0, 255]].tolist() == [[-2] * 3, [2] * 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_mean": None}, "image_mean is missing"),
        ({"image_mean": [0.5, 0.5]}, "each of three colours"),
        ({"image_mean": ["0.5"] * 3}, "each of three colours"),
        ({"image_std": [0.5, 0, 0.5]}, "not positive"),
        ({"do_normalize": "false"}, "not of type bool"),
        ({"resample": 9}, "none of Pillow's filters"),
        ({"size": {"longest_edge": 2}}, "would not fill one token"),
    ],
)
def test_a_processors_bad_settings(changes, message, copy_of):
    with pytest.raises(SimdrtError, match=message):
        tower_in(with_processor(copy_of("smolvlm"), changes))


@pytest.fixture
def model(tmp_path):
    """As wide as the towers' own models."""
    width = SEEING["smolvlm"][0]["text_config"]["hidden_size"]
    tiny = TinyLlama(hidden_size=width, num_attention_heads=2, num_key_value_heads=2)
    return tiny.save_gguf(tmp_path / "m.gguf")


@pytest.fixture
def save_mmproj(folder_of, tmp_path):
    def save(name, changes=(), shapes=()):
        tower, path = tower_in(folder_of(name)).tower, tmp_path / f"mmproj-{name}.gguf"
        tower.trace(expected := ExpectedTensors())
        writer = gguf.GGUFWriter(path, "clip")
        writer.add_name(name)
        writer.add_string("clip.projector_type", tower.projector)
        for key, value in {**tower.settings, **dict(changes)}.items():
            writer.add_key_value(f"clip.vision.{key}", value, gguf.GGUFValueType.get_type(value))
        for tensor, shape in (expected.shapes | dict(shapes)).items():
            if shape:
                writer.add_tensor(f"v.{tensor}".replace("v.mm.", "mm."), np.ones(shape, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return save


def test_other_files_in_the_folder_are_passed_over(model, save_mmproj):
    paths = {"<image>": save_mmproj("smolvlm"), "<start_of_image>": save_mmproj("gemma 3")}
    save_mmproj("qwen3.5")
    model.with_name("mmproj-unfinished.gguf").write_bytes(paths["<image>"].read_bytes()[:999])
    source = open_model(model, False)
    for marker, path in paths.items():
        vocabulary = SimpleNamespace(pieces=[marker])
        assert mmproj_for(replace(source, vocabulary=lambda v=vocabulary: v), "", False) == path


@pytest.mark.parametrize(
    ("name", "changes", "shapes", "message"),
    [
        ("qwen3.5", {}, {}, "it is for Qwen3.5"),
        ("smolvlm", {"projection_dim": 7}, {}, "for a model of width 7"),
        ("smolvlm", {"attention.head_count": [1, 3]}, {}, "not a positive number"),
        ("smolvlm", {"attention.layer_norm_epsilon": 1e9}, {}, "epsilon is"),
        ("smolvlm", {}, {"position_embd.weight": (3,)}, "position_embd.weight in .* has shape"),
        ("smolvlm", {}, {"blk.1.ln2.bias": None}, "no tensor blk.1.ln2.bias"),
    ],
)
def test_an_mmproj_that_does_not_fit(name, changes, shapes, message, model, save_mmproj):
    path = save_mmproj(name, changes, shapes)
    with pytest.raises(SimdrtError, match=message):
        tower_in(model, path)
    with pytest.raises(ValueError, match=f"cannot see.*{path.name}.*{message}"):
        tower_in(model)


def test_files_that_are_taken_for_others(model, save_mmproj):
    with pytest.raises(SimdrtError, match="goes after --mmproj"):
        open_model(path := save_mmproj("smolvlm"), False)
    with pytest.raises(SimdrtError, match="no mmproj file"):
        tower_in(model, model)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="git lfs pull"):
        tower_in(model)
