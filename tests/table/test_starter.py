import json
import re

import pytest

from ggufkit.compression import zstd
from ggufkit.table.counting import STARTER
from oracles.texts import unseen
from oracles.texts.open_sources import SOURCES
from scripts.build_starter import WEIGHTS

PERMITTED = {"public domain", "Apache-2.0", "BSD-3-Clause", "MIT", "PostgreSQL", "PSF-2.0",
             "WordNet"}  # fmt: skip


@pytest.fixture(scope="module")
def hottest():
    """The pieces in the file's first two million bytes."""
    with zstd.open(STARTER) as file:
        lines = file.read(2_000_000).split(b"\n")[:-1]
    return "\0".join(piece for line in lines for piece in json.loads(line)["pieces"])


def test_the_file_is_at_most_8_mb():
    assert STARTER.stat().st_size <= 8_000_000


def test_every_source_is_in_the_public_domain_or_permissively_licensed():
    assert {each for source in SOURCES for each in source.licence.split(" AND ")} <= PERMITTED


def test_every_source_is_credited_with_its_terms_and_no_other_is():
    page = STARTER.with_name("README.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| (.*?) \|.*\| (.*?) \|$", page)[1:]
    assert set(rows) == {(source.name, source.licence) for source in SOURCES}
    headings = re.findall(
        r"(?m)^=== (.*) ===$", STARTER.with_name("LICENSES.txt").read_text("utf-8")
    )
    assert set(headings) == PERMITTED - {"public domain"}


def test_every_kind_of_text_has_a_weight():
    assert {kind for source in SOURCES for kind in source.parts} == set(WEIGHTS)


def test_the_texts_that_are_counted_tuned_on_and_reported_are_apart():
    counted = [files for source in SOURCES for part in source.parts.values() for files in part]
    groups = counted, unseen.TUNING.values(), unseen.REPORTED.values()
    places = [{(files.package, files.pattern) for files in group} for group in groups]
    assert len(set.union(*places)) == sum(map(len, places))


@pytest.mark.parametrize(
    "phrase", [" of the", "self.", "<|im_start|>assistant", "可以", "ます。", "습니다", " nicht"]
)
def test_the_hottest_phrases_hold_english_code_chat_and_other_languages(hottest, phrase):
    assert phrase in hottest
