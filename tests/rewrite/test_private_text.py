"""Text is private unless --public-corpus says otherwise, and what it orders is marked so."""

import ctypes
import json
import os
import re
import stat
import sys
from pathlib import Path

import pytest

from ggufkit.container.model import open_model
from ggufkit.table.profile import embedded_profile, read_profile
from tests.helpers import (
    FIXTURE,
    FIXTURES,
    HELD_OUT,
    contents,
    refusal,
    run,
    run_json,
    table_files,
    toy_model,
)

TOY = ("--ignore", "key.missing", "--ignore", "tensor.missing")  # A toy is only a table.
CLUSTER = ("--cluster-ngrams", "--corpus", HELD_OUT)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(pattern):
    return set(map(mode_of, Path().glob(pattern)))


def mode_of(path):
    """On Windows, 0o644 stands for a list of rights that names all users."""
    if sys.platform != "win32":
        return stat.S_IMODE(path.stat().st_mode)
    rights, text, library = (
        ctypes.create_string_buffer(4096),
        ctypes.c_wchar_p(),
        ctypes.windll.advapi32,
    )
    assert library.GetFileSecurityW(
        str(path), 4, rights, len(rights), ctypes.byref(ctypes.c_ulong())
    )
    library.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        rights, 1, 4, ctypes.byref(text), None
    )
    return 0o644 if re.search(r";(WD|BU|AU)\)", text.value) else 0o600


def leaks(model):
    report = json.loads(run("validate", model, "--json", *TOY, code=None).stdout)
    (privacy,) = (check for check in report["models"][0]["checks"] if check["name"] == "privacy")
    return [finding["id"] for finding in privacy["findings"]]


def test_an_order_by_private_text_embeds_nothing_and_is_for_its_owner_alone(model):
    result = run("repack", model, *CLUSTER, "-o", "out.gguf")
    assert "for you alone" in result.stdout and "--min-count 1 takes them" in result.stderr
    assert not [key for key in open_model(Path("out.gguf")).metadata if "ngram_profile" in key]
    assert modes("out.*") == {0o600}
    printed = run("validate", "out.gguf", code=1).stdout
    assert "[private.order]" in printed and "Upload" not in printed
    assert run_json("validate", "out.gguf", code=1)["models"][0]["files"] == []
    run("verify", model, "out.gguf", "--tokens", 64)


@pytest.mark.parametrize("text", [(), ("--corpus", HELD_OUT, "--public-corpus")])
def test_an_order_by_the_starter_or_by_public_text_may_be_published(toy, text):
    result = run("repack", toy, "--cluster-ngrams", *text, "-o", "out.gguf")
    assert "private" not in result.output
    assert embedded_profile(open_model(Path("out.gguf"))).public
    assert modes("out.*") == {0o644} and leaks("out.gguf") == []


def test_ngrams_of_one_window_are_left_out_of_a_private_order_unless_they_are_asked_for():
    toy = toy_model("toy.gguf", 20_000, "F16")

    def rows(*options):
        run("repack", toy, "--cluster-ngrams", *options, "-o", "out.gguf", "--force")
        return table_files("out.gguf").paging.profiled_rows

    run("profile", toy, "--corpus", HELD_OUT, "-o", "usual")
    run("profile", toy, "--corpus", HELD_OUT, "--min-count", 1, "-o", "whole")
    every = rows("--corpus", HELD_OUT, "--public-corpus")
    repeated = rows("--corpus", HELD_OUT, "--public-corpus", "--min-count", 2)
    assert 0 < repeated < every / 2
    assert rows("--corpus", HELD_OUT) == rows("--profile", "usual") == repeated
    assert rows("--corpus", HELD_OUT, "--min-count", 1) == every
    assert rows("--profile", "usual", "--min-count", 1) == rows("--profile", "whole") == every


@pytest.mark.parametrize(
    "step",
    [
        ("repack", "--set", "general.name=x"),
        ("repack", "--table-type", "F16"),
        ("repack", "--hot-gib", 0.0001, "--link", "copy"),
        ("repack", "--cluster-ngrams"),
        ("split", "--ram-gib", 0.0005, "--reserve-gib", 0, "--ctx", 16, "--cold-dir", "nas"),
        ("merge",),
    ],
)
def test_the_mark_and_the_permissions_pass_through_a_later_step(toy, step):
    Path("nas").mkdir()
    run("repack", toy, *CLUSTER, "-o", "first.gguf")
    run(*step, "first.gguf", "-o", "out.gguf")
    assert leaks(min(Path().glob("out*.gguf"))) == ["private.order"]
    assert modes("out*") | modes("nas/*") == {0o600}


def test_a_public_order_replaces_a_private_one_and_only_the_owner_can_go_back(toy):
    run("repack", toy, *CLUSTER, "-o", "private.gguf")
    assert "cannot change that" in refusal("repack", "private.gguf", "--public-corpus")
    run("repack", "private.gguf", *CLUSTER, "--public-corpus", "-o", "out.gguf")
    listed = run_json("validate", "out.gguf", *TOY)["models"][0]["files"]
    assert set(listed) == set(contents(pattern="out.*")) - {"out.undo.ngram"}
    assert modes("out.undo.ngram") == {0o600}
    run("restore", "out.gguf", "-o", "back")
    assert contents("back") == contents(pattern="private.*") and modes("back/*") == {0o600}


def test_a_sum_of_profiles_is_public_only_if_every_part_is(toy):
    run("profile", toy, "--corpus", HELD_OUT, "-o", "private")
    run("profile", toy, "--corpus", HELD_OUT, "--public-corpus", "-o", "public")
    run("profile", toy, "--merge", "public", "--merge", "public", "-o", "twice")
    run("profile", toy, "--merge", "public", "--merge", "private", "-o", "mixed")
    added = ("--corpus", HELD_OUT, "--public-corpus", "--merge", "private")
    assert "the output is private" in run("profile", toy, *added, "-o", "added").stderr
    expected = {"public": True, "twice": True, "private": False, "mixed": False, "added": False}
    for name, public in expected.items():
        assert read_profile(Path(name)).public is public
        assert modes(name) == {0o644 if public else 0o600}
        run("repack", toy, "--cluster-ngrams", "--profile", name, "-o", f"{name}.gguf")
        assert leaks(f"{name}.gguf") == ([] if public else ["private.order"])


def test_nothing_makes_a_recording_or_a_private_profile_public(model):
    recording = FIXTURES / "v2" / "fixture.recording"
    declared = ("--merge", recording, "--public-corpus", "-o", "p")
    assert "holds private text" in refusal("profile", model, *declared)
    run("profile", model, "--merge", recording, "-o", "p")
    assert read_profile(Path("p")).public is False
    cluster = ("--cluster-ngrams", "--profile", "p", "--public-corpus")
    assert "holds private text" in refusal("repack", model, *cluster)


def test_a_profile_with_no_mark_is_private_until_its_owner_says_otherwise(model):
    old = ("--cluster-ngrams", "--profile", FIXTURES / "v1" / "fixture.profile", "--min-count", 1)
    run("repack", model, *old, "-o", "unknown.gguf")
    run("repack", model, *old, "--public-corpus", "-o", "declared.gguf")
    assert leaks("unknown.gguf") == ["private.order"] and leaks("declared.gguf") == []


def test_private_counts_are_never_embedded_for_later(model):
    assert "--public-corpus" in refusal("repack", model, "--corpus", HELD_OUT)
    run("profile", model, "--corpus", HELD_OUT, "--experts", "--expert-tokens", 64, "-o", "p")
    assert "are not embedded" in run("repack", model, "--profile", "p", "-o", "out.gguf").stderr
    facts = run_json("inspect", "out.gguf")
    assert facts["expert_profile"] and not facts["ngram_profile"] and leaks("out.gguf") == []


@pytest.mark.parametrize(
    "words",
    [
        ("repack", "--public-corpus"),
        ("repack", "--cluster-ngrams", "--public-corpus"),
        ("profile", "--trace", HELD_OUT, "--public-corpus", "-o", "p"),
    ],
)
def test_public_corpus_is_refused_where_there_is_no_text(words):
    assert "--public-corpus has no effect" in refusal(*words, FIXTURE)
