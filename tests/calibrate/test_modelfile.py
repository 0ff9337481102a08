"""tests/interop/test_ollama.py runs such Modelfiles in Ollama."""

import datetime
from pathlib import Path

import pytest

from ggufkit import shell
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.llamacpp.targets import OLDER, load_target
from ggufkit.quant.formats import ENCODABLE
from tests.helpers import dense_parts, refusal, run, with_changes, write_gguf

EXPORT = ("export", "m.gguf", "--format", "modelfile", "-o", "Modelfile")
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def write_model(template=TURNS, keys=None, tensors=None, architecture="llama"):
    keys = {"tokenizer.chat_template": template and text(template)} | (keys or {})
    return with_changes(dense_parts(architecture), keys, tensors, "m.gguf")


def exported(*options):
    result = run(*EXPORT, *options)
    return Path("Modelfile").read_text(), result.stderr


def test_the_modelfile_has_the_context_the_sampling_defaults_and_the_stop_token():
    sampling = {"temp": Value.of(Kind.F32, 0.6), "top_k": Value.of(Kind.I32, 20)}
    write_model(keys={f"general.sampling.{key}": value for key, value in sampling.items()})
    modelfile, warnings = exported("--ctx", 200)
    assert not warnings and modelfile.splitlines()[:5] == [
        "FROM ./m.gguf",
        "PARAMETER num_ctx 200",
        "PARAMETER temperature 0.6",
        "PARAMETER top_k 20",
        'PARAMETER stop "<|im_end|>"',
    ]
    assert "256 tokens" in exported("--ctx", "1k", "--force")[1]


def test_a_token_that_also_ends_reasoning_does_not_stop_the_model():
    reasoning = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|im_end|>{% endif %}"
    write_model(TURNS.replace("{{ m.content }}", reasoning + "{{ m.content }}"))
    assert "PARAMETER stop" not in exported()[0]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (TURNS.replace("m.role", "loop.index"), "same text around every turn"),
        (TURNS.replace("m.content", "m.content | tojson"), "same text around every turn"),
        ("{{ messages[-1].content }}", "each message once"),
        ("{{ raise_exception('No chats') }}", "No chats"),
        ("{% if %}", "cannot be read"),
    ],
)
def test_a_template_that_cannot_be_reproduced_is_refused(template, cause):
    write_model(template)
    message = refusal(*EXPORT)
    assert cause in message and "llama-server" in message


def test_a_date_that_ollama_cannot_print_stays_fixed_with_a_warning():
    write_model("{{ strftime_now('%Y') }} {{ strftime_now('%A') }}" + TURNS)
    modelfile, warnings = exported()
    assert "stays at today's" in warnings
    assert "currentDate" not in modelfile and datetime.date.today().strftime("%Y %A") in modelfile


def test_a_system_prompt_that_moves_to_the_last_turn_gets_a_warning():
    write_model(
        "{% for m in messages if m.role != 'system' %}"
        "[{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
        "{{ m.content }}]{% endfor %}"
    )
    assert "system prompt in the first turn" in exported()[1]


def test_a_base_model_gets_no_template_and_a_warning():
    write_model(None)
    modelfile, warnings = exported()
    assert modelfile == "FROM ./m.gguf\n" and "only continues text" in warnings


def test_an_embedder_gets_no_template_and_is_run_on_a_text():
    write_model(keys={"llama.pooling_type": u32(1)})
    assert run(*EXPORT).stdout.endswith(f"ollama run m {shell.quote('Some text')}\n")
    assert Path("Modelfile").read_text() == "FROM ./m.gguf\n"


@pytest.mark.parametrize(
    ("architecture", "rest"), [("llama", "FROM ./mmproj-m.gguf\n"), ("qwen35", "")]
)
def test_a_projector_comes_along_where_ollama_can_load_it(architecture, rest):
    write_model(None, architecture=architecture)
    keys = {"general.architecture": text("clip"), "clip.vision.projection_dim": u32(32)}
    write_gguf("mmproj-m.gguf", keys, {"mm.weight": ("F16", (32,), bytes(64))})
    modelfile, warnings = exported()
    assert modelfile == f"FROM ./m.gguf\n{rest}" and ("text only" in warnings) == (not rest)
    assert "is an input" in refusal(*EXPORT[:-1], "mmproj-m.gguf", "--force")
    assert "projector" in refusal("export", "mmproj-m.gguf", *EXPORT[2:], "--force")


@pytest.mark.parametrize("command", [("split", "--max-size", "300K"), ("quantize", "Q2_0")])
def test_a_refusal_gives_the_command_that_makes_the_model_loadable(command):
    write_model()
    run(command[0], "m.gguf", *command[1:], "-o", "my dir/out.gguf")
    path = min(Path("my dir").glob("*.gguf"))
    assert "target." in run("validate", path, "--target", "ollama", code=1).stdout
    remedy = shell.split(refusal("export", path, *EXPORT[2:]).rpartition(": ggufkit ")[2])
    run(*remedy)
    run("validate", remedy[-1], "--target", "ollama")
    run("export", remedy[-1], *EXPORT[2:])


def test_what_no_command_can_make_loadable_is_refused(paged):
    assert "ggufkit exec -- llama-server" in refusal("export", paged, *EXPORT[2:])
    write_model(keys={"tokenizer.ggml.pre": text("tiny_aya")})
    assert "lacks the pre-tokenizer tiny_aya" in refusal(*EXPORT)
    write_model(tensors={"blk.0.nextn.enorm.weight": (32,)}, architecture="qwen35")
    assert "--no-mtp" in refusal(*EXPORT)
    write_model().rename("a\u3000b.gguf")
    assert "plain name" in refusal("export", "a\u3000b.gguf", *EXPORT[2:])


def test_options_of_other_formats_are_refused_and_a_dry_run_writes_nothing():
    write_model()
    assert "--layers has no effect" in refusal(*EXPORT, "--layers", 2)
    assert "--ctx has no effect" in refusal(
        "export", "m.gguf", "--format=csv", "-o", "x", "--ctx=9"
    )
    assert run(*EXPORT, "--dry-run").stdout == "Would write Modelfile\n"
    assert not Path("Modelfile").exists()


def test_ollama_loads_every_type_that_a_budget_may_choose_by_default():
    ollama, older = load_target("ollama"), load_target(OLDER)
    assert all(map(ollama.accepts, filter(older.accepts, ENCODABLE)))
    only_newer = {*load_target("llama.cpp").architectures} - {*older.architectures}
    assert only_newer.isdisjoint(ollama.architectures)
