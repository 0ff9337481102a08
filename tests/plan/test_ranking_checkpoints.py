from pathlib import Path

import pytest

from ggufkit import shell
from ggufkit.container.metadata import text, u32
from tests.helpers import dense_parts, refusal, run, run_json, with_changes

MACHINE = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")
TEMPLATE = "tokenizer.chat_template"


def publish(name, keys=None, tensors=None):
    path = Path("repo", f"{name}.gguf")
    path.parent.mkdir(parents=True, exist_ok=True)
    keys = {k: text(v) if isinstance(v, str) else v for k, v in (keys or {}).items()}
    return str(with_changes(dense_parts(), keys, tensors, path))


@pytest.mark.parametrize(
    ("names", "key", "values"),
    [
        (("Bell-base-F16", "Bell-chat-BF16"), "general.finetune", ("base", "chat")),
        (("F16", "Q8_0"), "general.name", ("Bell 1.5", "Bell 2")),
        (("one", "two"), "general.version", ("v0.1", "v0.2")),
        (("base/m-Q8_0", "chat/m-Q8_0"), "general.name", ("Bell", "Bell Chat")),
        (("Bell-Q8_0", "Bell-it-Q8_0"), TEMPLATE, (None, "{{ messages }}")),
        (("m-Q4_0", "m-Q8_0"), "llama.block_count", (u32(1), u32(2))),
    ],
)
def test_a_folder_of_two_checkpoints_is_not_ranked_as_one(names, key, values):
    files = [publish(name, {key: value}) for name, value in zip(names, values, strict=True)]
    cause, _, commands = refusal("plan", "repo", *MACHINE).partition("Choose the model: ")
    assert "repo holds 2 different models" in cause
    words = [shell.split(command)[1:] for command in commands.split(" or ")]
    assert sorted(run_json(*each, *MACHINE)["model"] for each in words) == sorted(files)


def test_a_larger_vocabulary_is_another_checkpoint():
    publish("m-Q4_0")
    publish("m-Q8_0", tensors={"token_embd.weight": (32, 4096)})
    assert "the shapes of their tensors" in refusal("plan", "repo", *MACHINE)


def test_the_ways_in_which_publishers_quants_of_one_model_differ_give_no_warning():
    publish("Bell-8B-Q4_K_M", {"general.name": "Bell 8B", TEMPLATE: "old"})
    publish("Bell-8B-UD-Q4_K_XL", {"general.name": "bell-8b-GGUF", TEMPLATE: "mended"})
    publish("bell-8b.i1-IQ2_XXS", {"general.name": "Bell 8B IQ2_XXS", "general.version": "v1"})
    publish("BF16/Bell-8B-BF16", tensors={"output.weight": (32, 4096)})
    publish("mine", {"llama.block_count": u32(2), "llama.nextn_predict_layers": u32(1)})
    result = run("plan", "repo", *MACHINE)
    assert "warning" not in result.stderr and "does not run" not in result.stdout


@pytest.mark.parametrize(
    ("second", "name"), [("Bell-Q8_0", "Bell Awq Compatible"), ("Bell-mine-Q8_0", "Bell")]
)
def test_where_keys_and_file_names_disagree_the_ranking_says_so(second, name):
    publish("Bell-Q4_0", {"general.name": "Bell"})
    publish(second, {"general.name": name})
    assert "their losses do not compare" in run("plan", "repo", *MACHINE).stderr


def test_different_models_that_are_named_one_by_one_are_ranked_with_a_warning():
    files = [publish(tune, {"general.finetune": tune}) for tune in ("base", "chat")]
    result = run("plan", *files, *MACHINE)
    assert "differ in general.finetune" in result.stderr and "Best: " in result.stdout
