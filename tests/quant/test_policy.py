import dataclasses
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import ggufkit
from ggufkit.container.header import TensorSpec
from ggufkit.container.metadata import u32
from ggufkit.container.model import PlannedModel
from ggufkit.container.types import TYPES
from ggufkit.llamacpp.targets import load_target
from ggufkit.quant.formats import ENCODABLE, file_type_of
from ggufkit.quant.policy import Rule, TypeRequest, choose_types, type_for_target
from ggufkit.units import parse_size
from tests.helpers import cluster, imatrix_for, moe_model, run

F16 = TYPES["F16"]
TENSORS = [
    TensorSpec("token_embd.weight", (256, 9), F16),
    TensorSpec("blk.0.attn_norm.weight", (256,), F16),
    TensorSpec("blk.0.attn_q.weight", (96, 9), F16),
    TensorSpec("blk.0.ffn_up.weight", (256, 9), F16),
]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (TypeRequest(), "F16 F16 F16 F16"),
        (TypeRequest("Q4_K"), "Q6_K F16 Q5_0 Q4_K"),
        (TypeRequest("iq3"), "Q6_K F16 IQ4_NL IQ3_S"),
        (TypeRequest("Q4_K", pure=True), "Q4_K F16 Q5_0 Q4_K"),
        (TypeRequest("int4", (Rule.parse("embd|norm=iq3"),)), "IQ3_S F16 IQ4_NL IQ4_XS"),
    ],
)
def test_types_go_by_rule_role_and_row_width(asked, expected):
    model = PlannedModel(Path("m"), {"unknown.block_count": u32(1)}, {t.name: t for t in TENSORS})
    assert [choice.type.name for choice in choose_types(model, TENSORS, asked)] == expected.split()


def test_each_format_names_the_file_type_of_its_own_type():
    for kind in ENCODABLE:
        if kind.name != "Q2_0":  # which the gguf package lacks; see tests/interop/test_mixes.py
            assert kind.name in gguf.LlamaFileType(file_type_of(kind)).name
    assert [kind.bits for kind in ENCODABLE] == sorted(kind.bits for kind in ENCODABLE)


def test_plan_forecasts_the_size_that_quantize_writes():
    model = moe_model()
    advice = ggufkit.advise(model, ram_gib=0.002, vram_gib=0, reserve_gib=0, ctx=16, layout="hdd")
    (remedy,) = (each for each in advice.remedies if each.id == "quantize")
    run(*remedy.commands[0][1:], "-o", "out.gguf")
    forecast = parse_size(re.search(r"A quant of (\S+ \w+)", remedy.summary)[1])
    assert forecast == pytest.approx(Path("out.gguf").stat().st_size, 0.01)


@pytest.mark.parametrize("paged", [False, True])
def test_the_smaller_quant_that_plan_offers_has_its_table_counted(model, paged):
    source = cluster(model, "paged.gguf") if paged else model
    machine = {"ram_gib": 1, "vram_gib": 0, "reserve_gib": 0, "ctx": 16, "ram_gb_s": 0.01}
    (remedy,) = (r for r in ggufkit.advise(source, **machine).remedies if "quantize" in r.id)
    run(*remedy.commands[0][1:], "-o", "out/")
    forecast = parse_size(re.search(r"A quant of (\S+ \w+)", remedy.summary)[1])
    assert forecast == pytest.approx(sum(p.stat().st_size for p in Path("out").iterdir()), 0.02)


def test_plan_counts_on_the_types_that_need_an_imatrix_only_with_one():
    def remedy(**more):
        machine = {"ram_gib": 0.00072, "vram_gib": 0, "reserve_gib": 0, "ctx": 16, "layout": "hdd"}
        remedies = ggufkit.advise("moe.gguf", **machine, **more).remedies
        return next(each for each in remedies if each.id == "quantize")

    imatrix = imatrix_for(moe_model(widths=(128, 128, 256)), counts=np.arange(1, 9))
    without, weighted = remedy(), remedy(imatrix=imatrix)
    assert "would still not all fit" in without.summary and without.commands[0][3] == "--size"
    assert parse_size(weighted.commands[0][4]) < parse_size(without.commands[0][4])
    assert weighted.commands[0][-2:] == ["--imatrix", "imatrix.gguf"]
    for each in (without, weighted):
        run(*each.commands[0][1:], "--force")


def test_a_target_gets_no_type_that_needs_an_imatrix():
    tensor = TensorSpec("blk.0.ffn_up.weight", (256, 9), TYPES["Q1_0"])
    target = dataclasses.replace(load_target("llama.cpp"), rejected_types=("Q1_0",))
    assert type_for_target(tensor, target).name == "IQ3_S"
