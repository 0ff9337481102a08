"""What users stored with any release must open, whole, in this one."""

from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.llamacpp.targets import load_target
from ggufkit.presets import load_layout
from ggufkit.table.profile import embedded_profile, read_profile
from tests.by_the_document import rows_by_the_document
from tests.helpers import FIXTURE, FIXTURES, parts_of, run, run_json, table_files

# The samples are only tables, and earlier releases did not say whether their text was public.
UNPUBLISHED_TOY = [
    f"--ignore={finding}"
    for finding in ("key.missing", "tensor.missing", "private.order", "private.manifest")
]


def each_release_with(name):
    """A later folder has samples only of the formats that changed."""
    folders = sorted(path.parent for path in FIXTURES.glob(f"v*/{name}"))
    return pytest.mark.parametrize("samples", folders, ids=lambda path: path.name)


def test_there_are_samples():
    names = {path.name for path in (FIXTURES / "v1").iterdir()}
    assert names > {"paged.manifest.json", "fixture.profile", "layout.toml"}


@each_release_with("paged.manifest.json")
def test_a_paged_model_is_sound_and_its_manifests_restore_each_step(samples):
    run("validate", min(samples.glob("paged*.gguf")), "--fail-on", "warning", *UNPUBLISHED_TOY)
    facts = run_json("inspect", samples)
    assert facts["expert_profile"]["tokens"] == 3000 and facts["expert_profile"]["hit_rates"]
    assert facts["plan"]["machine"]["ram"] == 8 << 30
    assert embedded_profile(open_model(samples / facts["model"])).ngrams > 100
    run("restore", samples, "-o", "first")  # each checks the digests of what it rebuilds
    run("restore", "first", "-o", "toy")
    run("verify", "toy/toy.gguf", samples)
    table = open_model(Path("toy/toy.gguf")).tensors["per_layer_token_embd.weight"]
    rows = np.fromfile(table.path, np.float32, table.nbytes // 4, offset=table.offset)
    assert np.array_equal(rows_by_the_document(samples / facts["model"]).ravel(), rows)


@each_release_with("trellis")
def test_trellis_rows_still_stand_for_the_same_floats(samples):
    trunk = samples / "trellis" / "trellis.gguf"
    run("validate", trunk, *UNPUBLISHED_TOY)
    assert all(section.pages for section in table_files(trunk).paging.parts)
    run("repack", trunk, "--table-only", "--table-type", "F32", "-o", "floats.gguf")
    _, shape, data = parts_of("floats.gguf")[1]["per_layer_token_embd.weight"]
    for rows in (np.frombuffer(data, np.float32).reshape(shape[::-1]), rows_by_the_document(trunk)):
        assert np.array_equal(rows[::100], np.load(trunk.with_name("rows.npy")))


@each_release_with("fixture.profile")
def test_a_profile_and_a_recording_still_belong_to_the_fixture(samples):
    stored = read_profile(samples / "fixture.profile")
    assert not stored.public
    recording = FIXTURES / "v1" / "fixture.recording"
    merged = ("--merge", samples / "fixture.profile", "--merge", recording)
    run("profile", FIXTURE, *merged, "-o", "p")
    both = read_profile(Path("p"))
    assert both.tokens == stored.tokens + 32 and both.ngrams > stored.ngrams > 100
    assert np.array_equal(both.experts.counts, stored.experts.counts) and both.experts.hit_rates


def test_a_version_2_recording_has_the_same_ngrams_as_version_1_and_the_experts():
    for version in ("v1", "v2"):
        run("profile", FIXTURE, "--merge", FIXTURES / version / "fixture.recording", "-o", version)
    old, new = read_profile(Path("v1")), read_profile(Path("v2"))
    assert np.array_equal(*(np.concatenate(list(each.entries())) for each in (old, new)))
    assert old.experts is None and new.experts.counts.sum(axis=1).tolist() == [64, 64, 64]


@each_release_with("layout.toml")
def test_a_layout_and_a_target_load(samples):
    assert load_layout(samples / "layout.toml").page_size == 65536
    assert "qwen4exp" in load_target(samples / "target.toml").rejected_architectures


@each_release_with("calibration.profile")
def test_a_calibration_still_chooses_types_and_gives_an_imatrix(samples):
    path = samples / "calibration.profile"
    measured = read_profile(path).measured
    assert len(measured.matrices) > 40 and min(measured.sensitivities.values()) > 0
    assert (
        "measured sensitivities"
        in run("quantize", FIXTURE, "--bpw", 4, "--profile", path, "--dry-run").stdout
    )
    run("export", FIXTURE, "--profile", path, "--format", "imatrix", "-o", "imatrix.gguf")
    run("quantize", FIXTURE, "IQ2_M", "--imatrix", "imatrix.gguf", "-o", "out.gguf")
