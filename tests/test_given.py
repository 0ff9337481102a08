"""The API takes what the command line takes."""

from pathlib import Path

import pytest

import ggufkit
from tests.helpers import HELD_OUT


def test_one_name_stands_for_a_list_of_it(toy):
    profile = ggufkit.make_profile(toy, "a.profile", corpus=str(HELD_OUT))
    assert ggufkit.make_profile(toy, "b.profile", merge="a.profile").ngrams == profile.ngrams > 0
    ggufkit.write(ggufkit.plan_repack(toy, "out.gguf", ggufkit.Options(set="a=b")))
    report = ggufkit.verify(str(toy), "out.gguf", skip="behaviour")
    assert [check.status for check in report.verdicts[0].checks] == ["passed", "passed", "skipped"]
    (verdict,) = ggufkit.validate(toy, policy=ggufkit.Policy(ignore="manifest.absent")).verdicts
    assert verdict.model == "toy.gguf" and not verdict.checks[2].findings
    assert ggufkit.plan_launch(toy, "echo 'a b'").command == ["echo", "a b", "-m", "toy.gguf"]


def test_sizes_and_numbers_may_be_text():
    options = ggufkit.Options(max_size="12M", ram_gib="7.5", ctx="512", layout=Path("a.toml"))
    assert options == ggufkit.Options(max_size=12_000_000, ram_gib=7.5, ctx=512, layout="a.toml")
    assert ggufkit.Job(threads="3", max_memory="2GiB") == ggufkit.Job(3, 2 << 30)
    assert ggufkit.plan_synth("s.gguf", rows_per_head="real").files[0].size > 26 << 30


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (ggufkit.Options, {"max_size": "large"}),
        (ggufkit.Options, {"hot_gib": float("nan")}),
        (ggufkit.Options, {"ctx": "many"}),
        (ggufkit.Job, {"threads": 0}),
        (ggufkit.Job, {"link": "hard"}),
        (ggufkit.Policy, {"fail_on": "errors"}),
    ],
)
def test_what_the_command_line_refuses_is_a_usage_error(make, arguments):
    with pytest.raises(ggufkit.UsageError):
        make(**arguments)
