"""From a repository of safetensors to an answer, through the real converter and the real apps."""

import base64
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import oracles
from ggufkit.container.model import open_model
from ggufkit.plan.machine import GPU_RESERVE
from ggufkit.units import GIB, MIB
from oracles import llama_cpp, models, ollama
from tests.helpers import put, run
from tests.interop.programs import free_port, run_line, server

SMOLLM2, SMOLVLM = models.HUB_NAMES["smollm2"], "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture(autouse=True)
def a_user_with_llama_cpp(monkeypatch):
    """llama-server is on the PATH, in its source tree, and so is a Python that has torch."""
    folders = Path(sys.executable).parent, llama_cpp.BIN
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(models.torch_python().parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setenv("HF_HUB_CACHE", str(oracles.CACHE / "hub"))


def quantize(*words):
    """Return the lines that the command ends with, by their labels."""
    output = oracles.run(sys.executable, "-m", "ggufkit", "quantize", *words)
    return dict(re.findall(r"^(Check it|Run it|In Ollama): +(.*)", output, re.M))


def answer(line, content):
    with server(*shlex.split(line)) as running:
        messages = [{"role": "user", "content": content}]
        reply = running.post("v1/chat/completions", messages=messages, max_tokens=24)
    return reply["choices"][0]["message"]["content"]


def test_smollm2_goes_from_the_hub_to_an_answer_in_ollama_and_in_llama_server():
    card = "--vram-gib", "2240MB", "--ctx", "4k", "--target", "ollama"
    lines = quantize(f"hf://{SMOLLM2}", *card, "--calibrate", "auto", "--calibrate-tokens", "1k")
    model = open_model(Path("SmolLM2-135M-Instruct-quantize.gguf"))
    assert 90 * MIB < model.path.stat().st_size < 110 * MIB
    assert model.keys.text("general.source.repo_url").endswith(SMOLLM2)
    card = run_line(f"{lines['Check it']} --tokens 512 --markdown --no-greedy")
    assert f"base_model: {SMOLLM2}\n" in card
    assert "Paris" in answer(lines["Run it"], QUESTION)
    with ollama.serving(Path("ollama")) as running:
        export, _, rest = lines["In Ollama"].partition(" && ")
        brief = f"echo PARAMETER num_predict 16 >> {export.split()[-1]}"  # `run` samples at random.
        pasted = ["bash", "-c", f"{export} && {brief} && {rest} '{QUESTION}' > answer"]
        subprocess.run(pasted, env=running.environment, stdin=subprocess.DEVNULL, check=True)
        name = lines["In Ollama"].split()[-1]
        assert Path("answer").read_text().strip() and "Paris" in running.chat(name, QUESTION)
        stored = running.store
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(stored))
        run("repack", f"ollama://{name}", "--set", "general.license=mit")
        assert (
            "identical logits"
            in run(
                "verify", f"ollama://{name}", *Path().glob("*-repack.gguf"), "--tokens", 64
            ).stdout
        )


def test_smolvlm_goes_from_the_hub_to_an_answer_about_an_image():
    line = quantize(f"hf://{SMOLVLM}", "--vram-gib", 2.95)["Run it"]
    for colour in ("red", "blue"):
        picture = io.BytesIO()
        Image.new("RGB", (256, 64), colour).save(picture, "PNG")  # A wide one takes few tiles.
        url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What colour is this? Answer in one word."},
        ]
        assert colour in answer(line, content).lower()


_TINY_QWEN35 = """
import safetensors.torch, transformers
from oracles.tiny_models import HYBRID, MULTI_AXIS, SIZES
words = transformers.AutoTokenizer.from_pretrained("%s")
config = transformers.Qwen3_5TextConfig(**SIZES | HYBRID | MULTI_AXIS | {"vocab_size": len(words)})
model = transformers.AutoModelForCausalLM.from_config(config)
for folder in ("Lost", "Whole"):
    model.save_pretrained(folder)
    words.save_pretrained(folder)
block = {f"mtp.layers.0.{n}": t.clone() for n, t in model.model.layers[3].state_dict().items()}
block["mtp.fc.weight"] = model.lm_head.weight[:128].T.detach().contiguous()
safetensors.torch.save_file(model.state_dict() | block, "Whole/model.safetensors")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Whole", "Lost"])
def test_qwen35_reaches_ollama_whether_or_not_its_checkpoint_has_mtp_blocks(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(oracles.REPOSITORY))
    oracles.run(models.torch_python(), "-c", _TINY_QWEN35 % SMOLLM2)
    lines = quantize(name, "Q8_0", "--target", "ollama", "-o", "qwen.gguf")["In Ollama"]
    with ollama.serving(Path("ollama")) as running:
        imported = ["bash", "-c", lines.rpartition(" && ")[0]]
        subprocess.run(imported, env=running.environment, stdin=subprocess.DEVNULL, check=True)
        assert running.chat("qwen", QUESTION, tokens=4)


def test_the_converter_runs_a_repositorys_code_but_not_when_ggufkit_starts_it():
    """For Dream's tokenizer, the converter tells transformers to trust the repository."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = {"architectures": ["DreamModel"], "num_hidden_layers": 1, "vocab_size": 8, **sizes}
    put("Dream/config.json", json.dumps(config))
    put("Dream/tokenizer_config.json", '{"auto_map": {"AutoTokenizer": ["own.Words", null]}}')
    put("Dream/own.py", f"open({str(Path('ran').absolute())!r}, 'w').close()")
    save = "import torch, safetensors.torch as s; s.save_file({%r: torch.ones(8, 32)}, %r)"
    python = models.torch_python()
    oracles.run(python, "-c", save % ("model.embed_tokens.weight", "Dream/model.safetensors"))
    assert "failed on Dream" in run("quantize", "Dream", "Q8_0", code=2).stderr
    assert not Path("ran").exists()
    itself = [python, llama_cpp.source() / "convert_hf_to_gguf.py", "Dream"]
    subprocess.run(itself, env=os.environ | {"HF_HOME": "home"}, capture_output=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(("name", "gib"), [("smollm2", 2.45), ("granite", 3.6)])
def test_what_llama_cpp_puts_on_the_gpu_fills_what_the_card_has_for_it(name, gib):
    Path("source.gguf").symlink_to(models.gguf(name))
    quantize("source.gguf", "--vram-gib", gib, "--ctx", "16k", "-o", "fitted.gguf")
    port = free_port()
    device = [llama_cpp.BIN / llama_cpp.RPC_SERVER, "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(device, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            line = f"llama-server -m fitted.gguf -c 16384 --rpc 127.0.0.1:{port} --no-warmup -v"
            log = run_line(f"until (: > /dev/tcp/127.0.0.1/{port}); do sleep 0.1; done; {line}")
        finally:
            process.kill()
    found = re.findall(r"RPC\S* (model|KV|compute) buffer size = +([\d.]+) MiB", log)
    used = {use: float(size) * MIB for use, size in found}
    layers = re.findall(r"offloaded (\d+)/(\d+) layers", log)[-1]
    assert layers[0] == layers[1] and used["compute"] < GPU_RESERVE / 4
    assert 0.98 < (used["model"] + used["KV"]) / (gib * GIB - GPU_RESERVE) <= 1
