import hashlib
import json
import os
from pathlib import Path

import pytest

from ggufkit.errors import InputError, UsageError
from ggufkit.store import ollama
from ggufkit.store.ollama import ollama_commands, stored_model
from tests.helpers import native, put

QWEN = "registry.ollama.ai/library/qwen3/8b"


@pytest.fixture(autouse=True)
def stores(monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", "store")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("home").absolute()))
    monkeypatch.setattr(ollama, "SERVICE_STORE", Path("service"))


def add(name, *kinds, store="store"):
    """Store a model with a layer of each kind, whose blob holds that kind's name."""
    layers = []
    for kind in kinds:
        digest = hashlib.sha256(kind.encode()).hexdigest()
        put(f"{store}/blobs/sha256-{digest}", kind)
        media_type = f"application/vnd.ollama.image.{kind}"
        layers.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
    put(f"{store}/manifests/{name}", json.dumps({"layers": layers or None}))


@pytest.mark.parametrize(
    ("name", "manifest", "stem"),
    [
        ("qwen3:8b", QWEN, "qwen3-8b"),
        ("qwen3", "registry.ollama.ai/library/qwen3/latest", "qwen3"),
        ("me/mine", "registry.ollama.ai/me/mine/latest", "mine"),
        ("hf.co/org/Repo:Q4_K_M", "hf.co/Org/repo/q4_k_m", "Repo-Q4_K_M"),
    ],
)
def test_a_name_leads_to_its_blobs(name, manifest, stem, caplog):
    add(manifest, "license", "projector", "model")
    found = stored_model(f"ollama://{name}")
    assert (found.path.read_text(), found.projector.read_text()) == ("model", "projector")
    assert found.name == stem and not caplog.text


@pytest.mark.parametrize("store", ["home/.ollama/models", "service"])
def test_the_usual_stores_are_searched_unless_one_is_named(store, monkeypatch):
    add(QWEN, "model", store=store)
    with pytest.raises(InputError, match="none"):
        stored_model("ollama://qwen3:8b")
    monkeypatch.delenv("OLLAMA_MODELS")
    assert stored_model("ollama://qwen3:8b").path.parent.samefile(f"{store}/blobs")


def test_a_missing_model_gets_a_list_of_the_others():
    add(QWEN, "model")
    add("hf.co/org/repo/latest", "model")
    with pytest.raises(
        InputError, match=r"hf.co/org/repo:latest, qwen3:8b. Run `ollama pull qwen3`"
    ):
        stored_model("ollama://qwen3")


def test_a_store_that_may_not_be_read_is_not_called_empty(monkeypatch):
    def denied(path):
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(InputError, match="you may not read"):
        patch.setattr(os, "listdir", denied)
        stored_model("ollama://qwen3")


@pytest.mark.parametrize(
    ("kinds", "cause"),
    [
        ((), "cloud model"),
        (("tensor", "json"), "safetensors"),
        (("model", "adapter"), "LoRA adapter"),
        (("model", "model"), "several models"),
    ],
)
def test_what_is_not_one_gguf_model_is_refused(kinds, cause):
    add(QWEN, *kinds)
    with pytest.raises(InputError, match=cause):
        stored_model("ollama://qwen3:8b")


def test_a_template_outside_the_gguf_gets_a_warning(caplog):
    add(QWEN, "model", "template")
    assert stored_model("ollama://qwen3:8b").projector is None
    assert "ollama show --modelfile qwen3:8b" in caplog.text


def test_a_damaged_store_is_to_be_pulled_again():
    add(QWEN, "model")
    stored_model("ollama://qwen3:8b").path.unlink()
    with pytest.raises(InputError, match=r"lacks its file .* ollama pull"):
        stored_model("ollama://qwen3:8b")
    for manifest in ("{", '{"layers": [{"mediaType": "model", "digest": "../x"}]}'):
        put(f"store/manifests/{QWEN}", manifest)
        with pytest.raises(InputError, match=r"is damaged.* ollama pull"):
            stored_model("ollama://qwen3:8b")


@pytest.mark.parametrize("name", ["", "../x", "a/b/c/d", "a b", "a:"])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(UsageError, match="names no model"):
        stored_model(f"ollama://{name}")


def test_the_commands_put_the_modelfile_beside_the_model_and_replace_an_old_one():
    export, create, run = ollama_commands(Path("out/My Model-Q4_K_M.gguf"), 8192)
    modelfile = native("out/My Model-Q4_K_M.Modelfile")
    assert export[3:] == ["--format", "modelfile", "--ctx", "8192", "-o", modelfile]
    assert create == ["ollama", "create", "my-model-q4_k_m", "-f", modelfile]
    assert run == ["ollama", "run", "my-model-q4_k_m"]
    put(modelfile, "")
    assert ollama_commands(Path("out/My Model-Q4_K_M.gguf"))[0][-1] == "--force"
