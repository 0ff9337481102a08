"""One entry is all that an architecture needs, and one with no entry gets a default."""

import importlib.util
from pathlib import Path

import pytest

from ggufkit.container.metadata import text
from ggufkit.container.model import PlannedModel, open_model
from ggufkit.llamacpp.architectures import ARCHITECTURES, Architecture, architecture_of
from ggufkit.llamacpp.loader import review
from ggufkit.llamacpp.targets import NEWEST, load_target
from tests.helpers import dense_parts, with_changes


def entry_of(name):
    return architecture_of(PlannedModel(Path("m.gguf"), {"general.architecture": text(name)}, {}))


def test_every_entry_is_of_an_architecture_that_llama_cpp_has():
    assert set(ARCHITECTURES) <= set(load_target(NEWEST).architectures)


def test_every_runner_that_an_entry_names_is_a_module():
    for runner in {entry.runner for entry in ARCHITECTURES.values()} - {""}:
        assert importlib.util.find_spec(f"ggufkit.runner.architectures.{runner}"), runner


@pytest.mark.parametrize(("name", "role"), [("novel", "text"), ("xlm-roberta", "encoder")])
def test_an_unknown_architecture_has_no_runner_and_a_role_by_its_name(name, role):
    entry = entry_of(name)
    assert (entry.runner, entry.block_tensors, entry.role) == ("", None, role)


def test_an_entry_with_a_runner_needs_no_shapes(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "novel", Architecture(runner="llama"))
    found = review(open_model(with_changes(dense_parts("novel"))))
    assert entry_of("novel").runner == "llama"
    assert not found.errors and "lacks the shapes of novel's tensors" in found.unchecked


def test_a_fault_has_its_cause_apart_from_its_remedy():
    path = with_changes(dense_parts(), {"llama.context_length": None})
    (fault,) = review(open_model(path)).errors
    assert (fault.rule, fault.cause) == (
        "key.missing",
        f"{path} lacks the key llama.context_length",
    )
    assert fault.message == f"{fault.cause}. {fault.remedy}" and "--set" in fault.remedy
