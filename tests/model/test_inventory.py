"""Looking again for downloaded models. `tests/cli/test_models.py` has what is listed."""

import simdrt
from simdrt.families.llama import LLAMA
from simdrt.hub import catalogue
from simdrt.model import inventory
from tests.builders import TinyLlama


def test_only_what_has_changed_is_opened_again(tmp_path, monkeypatch, no_plugins):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(catalogue, "models", dict)
    opened, open_model = [], inventory.open_model
    monkeypatch.setattr(
        inventory,
        "open_model",
        lambda path, *a, **k: opened.append(path) or open_model(path, *a, **k),
    )

    def save(repo, **settings):
        (folder := tmp_path / f"models--o--{repo}" / "snapshots" / "main").mkdir(0o700, True, True)
        return TinyLlama(**settings).save_hugging_face(folder)

    def look():
        opened.clear()
        return {model.name: model.context_length for model in inventory.downloaded()}, opened

    a, b = save("a", max_position_embeddings=40), save("b", model_type="mine")
    assert look() == ({"o/a": 40}, [a, b])
    assert look() == ({"o/a": 40}, [])
    save("a", max_position_embeddings=100)
    assert look() == ({"o/a": 100}, [a])
    (a / "model.safetensors").unlink()
    assert look() == ({}, [a])
    simdrt.register(LLAMA._replace(architecture="mine", model_types=("mine",)))
    assert [*look()[0]] == ["o/b"]
