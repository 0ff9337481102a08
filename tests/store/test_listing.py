import itertools
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import ggufkit
from ggufkit import shell
from tests.helpers import refusal, run, run_json

MACHINE = {"ram_gib": 8, "vram_gib": 0, "layout": "nvme"}


@pytest.fixture(params=[503, 429, "hang up", "portal", "offline"])
def take_down(request, hub, monkeypatch):
    def take_down():
        if request.param == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.fail("", itertools.repeat(request.param))

    return take_down


def download(hub, *names):
    return [huggingface_hub.hf_hub_download("org/repo", name, endpoint=hub.url) for name in names]


def download_with_listing(hub, pattern):
    huggingface_hub.snapshot_download("org/repo", allow_patterns=pattern, endpoint=hub.url)


def test_a_cached_model_needs_no_download(hub, quants):
    (path,) = download(hub, quants[0])
    hub.requests.clear()
    advice = ggufkit.advise(f"hf://org/repo/{quants[0]}", **MACHINE)
    assert (advice.model, advice.download, len(hub.requests)) == (path, [], 1)


def test_a_cached_model_is_planned_while_the_hub_is_down(hub, quants, take_down):
    (path,) = download(hub, quants[0])
    take_down()
    for address in (f"hf://org/repo/{quants[0]}", "hf://org/repo:Q4_K_M", "hf://org/repo"):
        advice = ggufkit.advise(address, **MACHINE)
        assert (advice.model, advice.download, advice.ranking) == (path, [], [])
    assert "may not be its best" in run("inspect", "hf://org/repo").stderr
    for address in (f"hf://org/repo/{quants[1]}", "hf://org/repo:Q8_0"):
        assert "does not exist" not in refusal("plan", address)


def test_a_repository_that_is_cached_whole_is_ranked_while_the_hub_is_down(hub, quants, take_down):
    download_with_listing(hub, "*")
    expected = ggufkit.advise("hf://org/repo", **MACHINE).to_json()
    take_down()
    assert ggufkit.advise("hf://org/repo", **MACHINE).to_json() == expected
    assert len(expected["ranking"]) == 3


def test_some_cached_quants_do_not_pass_for_the_repositorys_ranking(hub, quants, take_down):
    download(hub, *quants[:2])
    take_down()
    cause, _, command = refusal("plan", "hf://org/repo").rpartition("run: ")
    assert "has 2 of its models" in cause
    ranking = run_json(*shell.split(command)[1:], "--ram-gib", 8)["ranking"]
    assert [Path(each["model"]).name for each in ranking] == quants[:2]


def test_a_cached_listing_shows_which_quants_are_missing(hub, quants, take_down):
    download_with_listing(hub, quants[0])
    take_down()
    message = refusal("plan", "hf://org/repo")
    assert "there is no ranking" in message and quants[1] in message
    plan = run_json(*shell.split(message.rpartition("run: ")[2])[1:], "--ram-gib", 8)
    assert plan["model"].endswith(quants[0])


def test_a_cached_listing_serves_while_only_the_api_is_down(hub, quants):
    download_with_listing(hub, quants[0])
    hub.fail("/api/models/org/repo", itertools.repeat(503))
    assert len(ggufkit.advise("hf://org/repo", **MACHINE).ranking) == 3


def test_one_failure_of_the_api_is_retried_before_the_cache_is_used(hub, quants):
    download(hub, quants[0])
    hub.fail("/api/models/org/repo", [503])
    assert len(ggufkit.advise("hf://org/repo", **MACHINE).ranking) == 3


@pytest.mark.long
def test_a_long_pause_is_skipped_only_where_the_cache_has_the_model(hub, quants):
    (path,) = download(hub, quants[0])
    hub.fail("/api/models/org/repo", [429], {"Retry-After": 300})
    assert ggufkit.advise(f"hf://org/repo/{quants[0]}", **MACHINE).model == path
    hub.fail("/api/models/org/repo", [429], {"Retry-After": 4})
    assert ggufkit.advise(f"hf://org/repo/{quants[1]}", **MACHINE).download
