import itertools
import shutil
import traceback
from pathlib import Path

import pytest
from huggingface_hub import constants

import ggufkit
from ggufkit.store import http
from tests.helpers import FIXTURE, moe_model, refusal, run, run_json
from tests.hub import SocksProxy, running, serving

MACHINE = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")
LISTING = "/api/models/org/repo"
FAULTS = [408, 429, 503, "hang up", "cut"]
FAULTS += [pytest.param(status, marks=pytest.mark.long) for status in (500, 502, 504)]


def plan(*addresses):
    return run_json("plan", *(addresses or ["hf://org/repo"]), *MACHINE)


@pytest.mark.parametrize("fault", FAULTS)
def test_five_passing_failures_of_each_request_change_no_ranking(hub, quants, fault):
    for addresses in (["hf://org/repo"], [f"{hub.url}/files/{name}" for name in quants]):
        expected = plan(*addresses)
        for ending in (LISTING, quants[1]):
            hub.fail(ending, [fault] * 5)
        assert plan(*addresses) == expected and hub.next_fault(quants[1])[0] in (None, "cut")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (429, "answers 429 Too Many Requests. Try again later"),
        (503, "answers 503"),
        (403, "Check that you have access"),
        (404, "does not exist"),
        ("hang up", "broke off"),
        ("portal", "is a web page"),
    ],
)
def test_a_file_that_cannot_be_fetched_leaves_no_ranking(hub, quants, fault, words):
    hub.fail(quants[1], itertools.repeat(fault))
    result = run("plan", "hf://org/repo", *MACHINE, code=2)
    assert not result.stdout and "there is no ranking" in result.stderr
    assert f"hf://org/repo/{quants[1]}" in result.stderr and words in result.stderr


def test_a_shard_that_cannot_be_fetched_leaves_no_ranking_of_plain_addresses(hub):
    whole = moe_model("served/whole.gguf", widths=(1, 1))
    run("split", whole, "--max-size", "50KiB", "-o", "served/m.gguf")
    first, *_, last, whole = sorted(path.name for path in Path("served").glob("*.gguf"))
    for fault in (503, 404):
        hub.fail(last, itertools.repeat(fault))
        message = refusal("plan", *(f"{hub.url}/files/{each}" for each in (first, whole)), *MACHINE)
        assert "there is no ranking" in message and last in message


def test_a_range_that_breaks_off_is_continued_and_not_begun_again(hub):
    shutil.copy(FIXTURE, "served/m.gguf")
    expected = plan()
    hub.fail("m.gguf", itertools.repeat("cut"))
    assert plan() == expected


@pytest.mark.parametrize(
    ("headers", "seconds"), [({"Retry-After": 1}, 1), ({"RateLimit": '"api";r=0;t=0'}, 1)]
)
def test_the_pause_that_a_server_asks_for_is_kept(hub, quants, headers, seconds):
    hub.fail(LISTING, [429], headers)
    assert f"Trying again in {seconds} s" in run("plan", "hf://org/repo", *MACHINE).stderr


def test_a_pause_of_an_hour_is_reported_and_not_waited_for(hub, quants):
    hub.fail(LISTING, [429], {"Retry-After": 3600})
    assert "Try again in 3,600 s" in refusal("plan", "hf://org/repo")


def test_one_refusal_ends_the_pauses_of_the_other_files(hub, quants):
    hub.fail(quants[0], [403])
    hub.fail(quants[1], [429], {"Retry-After": http.MAX_TOTAL_WAIT})
    assert "403" in refusal("plan", "hf://org/repo")
    assert sum(path.endswith(quants[1]) for path in hub.requests) <= 1


@pytest.mark.parametrize("headers_too", [False, True])
@pytest.mark.parametrize("start", ["hf://org/repo", "{}/files"])
def test_a_server_that_drips_meets_a_deadline(hub, quants, monkeypatch, start, headers_too):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    monkeypatch.setattr(http, "PAUSES", [0] * 100)  # On a busy machine, a drip may time out.
    hub.drip, hub.drip_headers = (1, 0.01), headers_too
    message = refusal("inspect", f"{start.format(hub.url)}/{quants[0]}")
    assert "is too slow" in message


@pytest.mark.long
def test_a_slow_line_may_take_longer_than_the_deadline_in_all(hub, quants, monkeypatch):
    expected = plan(address := f"{hub.url}/files/{quants[0]}")
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    hub.drip = 8192, 0.04  # The first range takes 64 such pauses.
    assert plan(address) == expected


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_a_socks_proxy_carries_the_requests(hub, quants, monkeypatch, scheme):
    with running(SocksProxy(hub)) as proxy:
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        assert len(plan()["ranking"]) == 3 and proxy.connections


def test_an_http_proxy_carries_the_requests_or_says_that_it_wants_a_password(
    hub, quants, monkeypatch
):
    with serving("served") as proxy:
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.setenv("http_proxy", proxy.url)
        assert len(plan()["ranking"]) == 3 and not hub.requests
        proxy.fail("", [407])
        assert "password of http_proxy" in refusal("plan", "hf://org/repo").lower()


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("ALL_PROXY", "socks://me:hunter2@127.0.0.1:{}", "socks5://"),
        ("all_proxy", "socks4://me:hunter2@127.0.0.1:{}", "socks5://"),
        ("HTTPS_PROXY", "http://me:hunter2/x@127.0.0.1:{}", "HOST:PORT"),
        ("ALL_PROXY", "socks5://me:hunter2@127.0.0.1:{}", "Check the kind"),
        ("SSL_CERT_FILE", "gone.pem", "a PEM file"),
    ],
)
def test_a_setting_that_cannot_work_is_named(hub, monkeypatch, variable, value, words):
    monkeypatch.delenv("NO_PROXY")
    with running(SocksProxy(hub)) as proxy:
        monkeypatch.setenv(variable, value.format(proxy.server_address[1]))
        message = refusal("plan", "hf://org/repo")
    assert variable.lower() in message.lower() and words in message and "hunter2" not in message


def with_secrets(hub, name):
    return f"{hub.url.replace('//', '//me:hunter2@')}/files/{name}?sig=hunter2%2B#hunter2"


def test_a_password_and_a_signature_reach_their_server_and_no_output(hub, quants):
    addresses = [with_secrets(hub, name) for name in quants]
    with serving("served") as other:
        hub.storage = other
        hub.fail(quants[0], [503])
        for words in (["plan", *addresses, *MACHINE], ["inspect", addresses[0]]):
            for form in ([], ["--json"]):
                result = run(*words, *form)
                assert "hunter2" not in result.output and "in place of ***" in result.stderr
    assert all(path.endswith("?sig=hunter2%2B") for path in hub.requests)
    assert hub.authorizations == {"Basic bWU6aHVudGVyMg=="} and other.authorizations == {None}
    assert other.requests and "hunter2" not in str(other.requests)


@pytest.mark.parametrize("fault", [401, 404, 503, "hang up", "portal", "redirect", "damage"])
def test_no_failure_shows_a_password_or_a_signature(hub, quants, fault, capfd):
    hub.fail(quants[0], itertools.repeat(fault))
    if fault == "redirect":
        hub.redirect = "/login?next=hunter2#hunter2"
    elif fault == "damage":
        Path("served", quants[0]).write_bytes(b"GGUF\3\0\0\0" + b"\xff" * 99)
    address = with_secrets(hub, quants[0])
    with pytest.raises(ggufkit.GgufkitError) as caught:
        ggufkit.inspect(address)
    shown = "".join(traceback.format_exception(caught.value))  # as with --debug
    assert quants[0] in shown and "hunter2" not in shown + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("command", "address"),
    [
        ("plan", "http://me:hunter2@127.0.0.1:{}/files/?sig=hunter2"),
        ("plan", "http://me:hunter2/x@127.0.0.1:{}/files/m.gguf"),
        ("plan", "http://me:hunter2#x@127.0.0.1:{}/files/m.gguf"),
        ("plan", "http://me:hunter2@[127.0.0.1:{}/files/m.gguf"),
        ("plan", "http://me:hunter2@127.0.0.1:{}/org?token=hunter2"),
        ("plan", "HTTP://me:hunter2@127.0.0.1:{}/files/m.gguf?sig=hunter2"),
        ("plan", "ftp://me:hunter2@127.0.0.1:{}/files/m.gguf?sig=hunter2"),
        ("plan", "hf://me:hunter2@127.0.0.1/repo"),
        ("merge", "http://me:hunter2@127.0.0.1:{}/files/m.gguf?sig=hunter2"),
        ("validate", "http://me:hunter2@127.0.0.1:{}/files/m.gguf?sig=hunter2"),
    ],
)
def test_an_address_that_is_refused_is_shown_without_its_secrets(hub, command, address):
    message = refusal(command, address.format(hub.server_port))
    assert "127.0.0.1" in message and "hunter2" not in message


@pytest.mark.parametrize("token", ["hunter2\u200b", "hunter2\x1b"])
def test_a_token_with_a_stray_character_is_refused_and_not_shown(hub, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    message = refusal("plan", "hf://org/repo")
    assert "HF_TOKEN" in message and "hunter2" not in message
