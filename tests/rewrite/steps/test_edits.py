from pathlib import Path

import gguf
import pytest

from tests.helpers import parts_of, refusal, run


def test_keys_keep_their_type_and_place_and_new_ones_go_last(toy):
    Path("template").write_text("{{ hi }}")
    edits = ["qwen4exp.block_count=7", "tokenizer.chat_template=@template", "a=1.5", "b=true",
             "c=plain words", "d:i16[]=[1,-2]", "e:str=12", "f=@@x", "g=12"]  # fmt: skip
    run("repack", toy, "-o", "out.gguf", *(word for edit in edits for word in ("--set", edit)))
    fields = gguf.GGUFReader("out.gguf").fields
    found = [(fields[e.split("=")[0].split(":")[0]]) for e in edits]
    assert [(field.types[-1].name, field.contents()) for field in found] == [
        ("UINT32", 7), ("STRING", "{{ hi }}"), ("FLOAT32", 1.5), ("BOOL", True),
        ("STRING", "plain words"), ("INT16", [1, -2]), ("STRING", "12"), ("STRING", "@x"),
        ("UINT32", 12),
    ]  # fmt: skip
    (old_keys, old_tensors), (new_keys, new_tensors) = parts_of(toy), parts_of("out.gguf")
    assert list(new_keys) == [*old_keys, *"abcdefg"]
    assert new_tensors == old_tensors


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("qwen4exp.block_count=-1", "not a u32"),
        ("qwen4exp.block_count=1.5", "not a u32"),
        ("qwen4exp.ple.layers=3", "not a u32[]"),
        ("split.count=2", "cannot be set"),
        ("a:float=1", "no value type"),
        ("nothing", "KEY=VALUE"),
    ],
)
def test_a_wrong_edit_is_refused(toy, edit, words):
    assert words in refusal("repack", toy, "--set", edit)
