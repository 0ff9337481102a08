import pytest

from tests.helpers import HELD_OUT, csv_trace, imatrix_for, moe_model, refusal, run, skewed_picks


@pytest.mark.parametrize(
    "words",
    [
        ("plan", "--vram-gib", 24, "--vram-gib=12"),
        ("profile", "--corpus", HELD_OUT, "--field", "a", "--field", "b", "-o", "p"),
        ("merge", "-oa.gguf", "--force", "--output", "b.gguf"),
    ],
)
def test_an_option_that_takes_one_value_is_refused_two(toy, words):
    assert "takes one value" in refusal(*words, toy)


def test_the_same_value_twice_and_a_programs_own_options_pass(toy):
    run("plan", toy, "--ram-gib", 8, "--ram-gib", 8)
    run("exec", toy, "--print-env", "--", "x", "--stream", "a", "--stream", "b")


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        (("bench", "--write-layout", "l.toml", "--tokens", 9), "--tokens"),
        (("pin", "--status", "--ram-gib", 8), "--ram-gib"),
        (("exec", "--build-bridge", "lib"), "MODEL"),
        (("profile", "--trace", "trace.csv", "--expert-tokens", 99, "-o", "q"), "--expert-tokens"),
        (("profile", "--trace", "trace.csv", "--min-count", 2, "-o", "q"), "--min-count"),
        (("profile", "--trace", "trace.csv", "--field", "a", "-o", "q"), "--field"),
        (("plan", "--profile", "p", "--imatrix", "imatrix.gguf"), "--imatrix"),
        (("repack", "--profile", "p", "--imatrix", "imatrix.gguf"), "--imatrix"),
        (("verify", "imatrix.gguf", "--field", "a"), "--field"),
    ],
)
def test_an_option_that_the_job_has_no_use_for_is_refused(words, unused):
    model = moe_model()
    imatrix_for(model)
    run("profile", model, "--trace", csv_trace(skewed_picks(99)), "-o", "p")
    assert f"{unused} has no effect" in refusal(*words, model)
