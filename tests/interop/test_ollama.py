"""The target `ollama`, Modelfiles and `ollama://`, against the real Ollama."""

import base64
import contextlib
import datetime
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from ggufkit.cli.main import cli
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.container.types import INTEGER_TYPES, TYPES
from ggufkit.errors import InputError
from ggufkit.llamacpp.targets import load_target, obstacles
from ggufkit.store.ollama import ollama_commands, stored_model
from ggufkit.text.chat import ChatTemplate
from ggufkit.text.messages import Conversation
from ggufkit.text.omissions import Omissions
from ggufkit.text.tokenizer import Tokenizer
from oracles import REPOSITORY, llama_cpp, models, ollama, random_models
from tests.helpers import dense_parts, floats, parts_of, put, run, with_changes, write_gguf

TARGET = load_target("ollama")
ROLES = {"s": "system", "u": "user", "a": "assistant"}
GREEDY = {"temperature": 0, "num_thread": 1}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Tells the tides"}}]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def import_bare(server, path, name="m", more=""):
    put("bare", f"FROM {Path(path).absolute()}\n{more}")
    server.cli("create", name, "-f", "bare")


def failure(server, path, more=""):
    """Return Ollama's error and its log if it cannot run a file, or else an empty string."""
    start, options = server.log.stat().st_size, GREEDY | {"num_predict": 2, "num_ctx": 256}
    try:
        import_bare(server, path, more=more)
        server.post("generate", model="m", prompt="It was", raw=True, options=options, keep_alive=0)
    except RuntimeError as error:
        server.cli("ps")  # This raises if the server itself has died.
        return f"{error} {server.log.read_bytes()[start:]}"
    return ""


def agrees(server, path):
    """Assert that the target accepts a file just if Ollama runs it, and return whether it does."""
    found, error = list(obstacles(TARGET, open_model(Path(path)), False)), failure(server, path)
    assert bool(found) == bool(error), (path, found, error)
    return not found


def hand_over(server, path, *options):
    """Export a Modelfile, import it by the line that this prints, and return the model's name."""
    result = run("export", path, "--format", "modelfile", "-o", "Modelfile", "--force", *options)
    _, *create = shlex.split(re.search("Import it: (.*)", result.stdout)[1])
    server.cli(*create)
    return create[1]


def chat(roles):
    return [{"role": ROLES[r], "content": f'Text {i},\n"so" é'} for i, r in enumerate(roles)]


def jinja_prompts(path, chats, **variables):
    variables["add_generation_prompt"] = True
    template = ChatTemplate(Tokenizer(open_model(Path(path))), day=datetime.date.today())
    with contextlib.closing(template):
        chats = (Conversation(chat(roles), [], variables) for roles in chats)
        return [template.apply(each, "", Omissions()).decode() for each in chats]


def same_prompts(server, name, path):
    chats = ("u", "su", "uauau", "suauauauau")
    return [server.prompt(name, chat(roles)) for roles in chats] == jinja_prompts(path, chats)


def chat_model(template, keys=None, path="m.gguf"):
    if template.endswith(".jinja"):
        template = (llama_cpp.source() / "models" / "templates" / template).read_text()
    keys = {"tokenizer.chat_template": text(template)} | (keys or {})
    return with_changes(dense_parts(context_length=8192), keys, path=path)


# The target


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])  # one for each of its engines
def test_the_target_accepts_just_the_types_that_ollama_runs(server, architecture):
    """The accepted types share one model, which has a block for each."""

    def model_of(kinds):
        norms = (
            "attn_norm",
            "ffn_norm",
            *("attn_q_norm", "attn_k_norm") * (architecture != "llama"),
        )
        sizes = {"attention.head_count_kv": 2, "feed_forward_length": 256}
        metadata, tensors = dense_parts(architecture, len(kinds), norms, **sizes)
        metadata[f"{architecture}.rope.freq_base"] = Value.of(Kind.F32, 1e4)
        for block, kind in enumerate(kinds):
            inward = floats(np.ones((256, 32)))
            tensors |= {f"blk.{block}.ffn_{name}.weight": inward for name in ("gate", "up")}
            down = kind.name, (256, 32), bytes(kind.nbytes((256, 32)))
            tensors[f"blk.{block}.ffn_down.weight"] = down
        return write_gguf("m.gguf", metadata, tensors)

    kinds = [kind for kind in TYPES.values() if kind not in INTEGER_TYPES]
    assert agrees(server, model_of(list(filter(TARGET.accepts, kinds))))
    assert not any(agrees(server, model_of([kind])) for kind in kinds if not TARGET.accepts(kind))


def test_the_target_accepts_just_the_tiny_models_that_ollama_runs(server):
    refused = {path.stem for path in models.tiny().glob("*.gguf") if not agrees(server, path)}
    assert refused == {"deepseek41", "qwen4exp", "qwen35"}  # The last has fused tensors.
    run("repack", models.tiny() / "qwen35.gguf", "--target", "ollama", "-o", "unfused.gguf")
    assert agrees(server, "unfused.gguf")


def test_shards_run_only_once_they_are_joined(server):
    run("split", models.tiny() / "llama.gguf", "--max-size", "700K", "-o", "split.gguf")
    first = min(Path().glob("split-*.gguf"))
    assert not agrees(server, first)
    run("merge", first, "-o", "whole.gguf")
    assert agrees(server, "whole.gguf")


def test_the_tensors_that_the_target_rejects_do_not_load(server):
    for option in ("mtp", "fused"):
        recipe = random_models.deepseek2(**{option: True})
        assert not agrees(server, random_models.write(recipe, Path("m.gguf")))
    parts = parts_of(models.tiny() / "qwen35moe.gguf")
    keys = {"qwen35moe.block_count": u32(5), "qwen35moe.nextn_predict_layers": u32(1)}
    mtp = {name.replace("blk.3", "blk.4"): t for name, t in parts[1].items() if "blk.3" in name}
    assert not agrees(server, with_changes(parts, keys, mtp | {"blk.4.nextn.enorm.weight": (64,)}))
    fused = {f"blk.0.ffn_{name}_exps.weight": None for name in ("gate", "up")}
    fused["blk.0.ffn_gate_up_exps.weight"] = (64, 64, 6)
    assert not agrees(server, with_changes(parts, tensors=fused))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "key", "complaint", "unasked"),
    [
        # Ollama's own engine takes these names only with a whole model, or stops at Llama's shape.
        ("architectures", "general.architecture", "unknown model arch", "gemma3n qwen35 qwen35moe"),
        ("tokenizers", "tokenizer.ggml.model", "unknown tokenizer", "gemma4"),
        ("pre_tokenizers", "tokenizer.ggml.pre", "unrecognized pre-tokenizer", "gemma4 qwen35"),
    ],
)
def test_the_target_lists_the_names_that_ollama_knows(server, field, key, complaint, unasked):
    def is_known(name):
        start, parts = server.log.stat().st_size, dense_parts(name if "arch" in key else "llama")
        failure(server, with_changes(parts, {key: text(name)}))
        return complaint.encode() not in server.log.read_bytes()[start:]

    names = {*getattr(load_target("llama.cpp"), field)} - {*unasked.split()}
    assert set(filter(is_known, names)) == names & {*getattr(TARGET, field)}


# Modelfiles


def test_the_lines_in_the_docs_give_smollm2_its_own_prompts_and_an_answer(server):
    Path("model.gguf").symlink_to(models.gguf("smollm2"))
    *lines, last = re.findall(r"^\$ (.*)", (REPOSITORY / "docs" / "apps.md").read_text(), re.M)
    path = f"{Path(sys.executable).parent}{os.pathsep}{server.environment['PATH']}"
    script = " && ".join(lines)
    subprocess.run(["bash", "-c", script], env=server.environment | {"PATH": path}, check=True)
    name = last.split()[-1]
    assert same_prompts(server, name, "small.gguf")
    assert "Paris" in server.chat(name, "What is the capital of France?", 12)
    assert "8192" in server.cli("ps")


def test_granite_chats_only_with_the_modelfile(server):
    path, question = models.quantized("granite", "Q4_K_M"), "What is the capital of France?"
    import_bare(server, path)
    assert server.post("show", model="m")["template"] == "{{ .Prompt }}"
    name = hand_over(server, path)
    assert same_prompts(server, name, path)
    messages = [{"role": "user", "content": question}]
    reply = server.post("chat", model=name, messages=messages, options=GREEDY | {"num_predict": 99})
    assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop"
    with pytest.raises(RuntimeError, match="does not support tools"):
        server.prompt(name, messages, tools=TOOLS)


@pytest.mark.slow
def test_smolvlm_answers_about_an_image(server):
    Path("v.gguf").symlink_to(models._converted("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct"))
    one_tile = "clip.vision.preproc_image_size=512"
    run("repack", models.projector(), "--set", one_tile, "-o", "mmproj-v.gguf")
    name = hand_over(server, "v.gguf")
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(picture := io.BytesIO(), "PNG")
        images = [base64.b64encode(picture.getvalue()).decode()]
        messages = [{"role": "user", "content": "What colour is this?", "images": images}]
        options = GREEDY | {"num_predict": 16}
        reply = server.post("chat", model=name, messages=messages, options=options)
        assert colour in reply["message"]["content"].lower()


def test_a_projector_would_keep_qwen35_from_loading(server):
    error = failure(server, models.tiny() / "qwen35moe.gguf", f"FROM {models.projector()}")
    assert "unknown model architecture" in error


def test_an_embedder_embeds(server):
    assert server.cli("run", hand_over(server, models.embedder()), "Some text").count(",") == 383


@pytest.mark.parametrize(
    "template",
    [
        "meta-llama-Llama-3.2-3B-Instruct.jinja",
        "Mistral-Small-3.2-24B-Instruct-2506.jinja",
        "google-gemma-2-2b-it.jinja",
        "openai-gpt-oss-120b.jinja",
        '{% raw %}""" {{ .Prompt }} {start} """\n# \\n\t`\u3000\u200d😀{% endraw %}'
        + TURNS
        + '"""',
    ],
    ids=lambda template: template[:12],
)
def test_ollama_builds_the_prompts_of_the_jinja_template(server, template):
    assert same_prompts(server, hand_over(server, chat_model(template)), "m.gguf")


@pytest.mark.slow
def test_llama_cpps_templates_are_reproduced_or_else_not_silently(server):
    refused, warned, same = [], [], []
    for template in (llama_cpp.source() / "models" / "templates").glob("*.jinja"):
        words = "export", chat_model(template.name), "--format=modelfile", "-o", "Modelfile"
        result = CliRunner().invoke(cli, [*map(str, words), "--ctx=8k", "--force"])
        if result.stderr:
            (refused if result.exit_code else warned).append(template.stem)
        else:
            server.cli("create", "m", "-f", "Modelfile")
            assert same_prompts(server, "m", "m.gguf"), template.stem
            same.append(template.stem)
    assert all(name.endswith("-tts") for name in refused)  # These speak, and do not chat.
    assert (len(same), len(refused), warned) == (77, 4, ["mistralai-Mistral-Nemo-Instruct-2407"])


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_prompt_has_one_bos(server, architecture, adds_bos):
    keys = {
        "tokenizer.chat_template": text("{{ bos_token }}" + TURNS),
        "tokenizer.ggml.add_bos_token": Value.of(Kind.BOOL, adds_bos),
        "tokenizer.ggml.pre": text("qwen2"),  # Both engines know it.
    }
    path = with_changes(parts_of(models.tiny() / f"{architecture}.gguf"), keys)
    name, options = hand_over(server, path), GREEDY | {"num_predict": 1}
    reply = server.post("chat", model=name, messages=chat("u"), options=options)
    (prompt,) = jinja_prompts(path, ["u"])
    assert reply["prompt_eval_count"] == len(Tokenizer(open_model(path)).encode(prompt))


def test_thinking_is_set_apart_and_can_be_switched_off(server):
    name = hand_over(server, chat_model("Qwen3.5-4B.jinja"))
    for think in (True, False):
        expected = jinja_prompts("m.gguf", ["uau"], enable_thinking=think)
        assert [server.prompt(name, chat("uau"), think=think)] == expected
    options = GREEDY | {"num_predict": 8}
    reply = server.post("chat", model=name, messages=chat("u"), options=options)["message"]
    assert reply["thinking"] and not reply["content"]  # A random model never closes the tag.
    begun = [*chat("u"), {"role": "assistant", "thinking": "Hm", "content": "So"}]
    assert server.prompt(name, begun).endswith("assistant\n<think>Hm</think>So")
    put("Modelfile", Path("Modelfile").read_text() + "RENDERER qwen3.5\nPARSER qwen3.5\n")
    server.cli("create", name, "-f", "Modelfile")
    assert "Tells the tides" in server.prompt(name, chat("u"), tools=TOOLS)


@pytest.mark.parametrize("architecture", ["gemma4", "nemotron_h", "nemotron_h_moe"])
def test_ollamas_own_renderers_are_left_to_work(server, architecture):
    path = with_changes(dense_parts(architecture), {"tokenizer.chat_template": text(TURNS)})
    assert "tools" in server.post("show", model=hand_over(server, path))["capabilities"]
    assert "TEMPLATE" not in Path("Modelfile").read_text()


@pytest.mark.parametrize(
    "file", ["~my \"dir\"/é #1 'x'.gguf", "-模型.gguf", f"{'long-' * 20}.gguf"]
)
def test_the_printed_commands_work_for_odd_names_and_from_another_folder(server, file):
    Path(file).parent.mkdir(exist_ok=True)
    keys = {"general.sampling.temp": Value.of(Kind.F32, 0.6), "general.sampling.top_k": u32(20)}
    export, create, start = ollama_commands(chat_model(TURNS, keys, file), 512)
    run(*export[1:])
    server.cli(*create[1:])
    server.cli(*create[1:-1], Path(create[-1]).absolute(), cwd=Path("/"))
    shown = server.post("show", model=start[-1])["parameters"].split()
    expected = {"num_ctx": "512", "temperature": "0.6", "top_k": "20", "stop": '"<|im_end|>"'}
    assert dict(zip(shown[::2], shown[1::2], strict=True)) == expected


# The store


def test_models_are_found_in_a_store_that_ollama_wrote(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(server.store))
    path = models.tiny() / "llama.gguf"
    keys = {"general.architecture": text("clip"), "general.type": text("mmproj")}
    keys["clip.vision.block_count"] = u32(1)
    projector = write_gguf("mmproj.gguf", keys, {"mm.weight": floats(np.ones(32))})
    for name, stem in {"a": "a", "me/B:8b": "B-8b", "hf.co/org/c:Q4_K_M": "c-Q4_K_M"}.items():
        import_bare(server, path, name, "FROM ./mmproj.gguf")
        found = stored_model(f"ollama://{name}")
        assert found.name == stem and found.path.read_bytes() == path.read_bytes()
        assert found.projector.read_bytes() == projector.read_bytes()
    keys = {"general.architecture": text("llama"), "general.type": text("adapter")}
    write_gguf("lora.gguf", keys, {"output.weight.lora_a": floats(np.ones(32))})
    import_bare(server, path, "tuned", "ADAPTER ./lora.gguf")
    with pytest.raises(InputError, match="LoRA adapter"):
        stored_model("ollama://tuned")
    with pytest.raises(InputError, match="me/B:8b"):
        stored_model("ollama://absent")
