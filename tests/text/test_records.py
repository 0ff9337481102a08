"""Records are read whole wherever a read ends, and one that is too long for memory is refused."""

import io
import json
import tracemalloc
from pathlib import Path

import pyarrow.parquet
import pytest

from ggufkit.errors import InputError
from ggufkit.job import INTERPRETER_MEMORY, Job
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.text.memory import MAX_RECORD
from ggufkit.text.records import json_records
from ggufkit.units import MIB
from tests.helpers import FIXTURE, put, refusal
from tests.text.conversations import said
from tests.text.logs import CHUNKS, WHOLE
from tests.text.reading import BARE, documents, lines, tokenizer_with

SMALL = Job(max_memory=INTERPRETER_MEMORY + 64 * MIB)
ALLOWED = 40 * MIB
TOO_LARGE = "the record is too large to read within --max-memory"
CHATS = {
    "one long message": lambda scale: [said("user", "a word " * 1_100_000 * scale)],
    "wide characters": lambda scale: [said("user", "😀" + "a word " * 270_000 * scale)],
    "many messages": lambda scale: [said("user", f"word {i}") for i in range(28_000 * scale)],
}


class Trickle(io.StringIO):
    """A stream that returns a few characters for each read."""

    def __init__(self, text, step):
        super().__init__(text)
        self.step = step

    def read(self, size):
        return super().read(min(size, self.step))


def values_in(stream, job=Job(), arrays=False):
    return [value for _, value in json_records(stream, "a", job, arrays)]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("step", [1, 7, 50])
def test_records_are_whole_wherever_a_read_ends(indent, step):
    record = {**WHOLE, "n": -1.5e3, "a": True, "low": float("-inf"), "escapes": '😀\\"é'}
    one_by_one, array = (
        json.dumps(record, indent=indent) * 3,
        json.dumps([record] * 3, indent=indent),
    )
    assert values_in(Trickle(one_by_one, step)) == [record] * 3
    assert values_in(Trickle(array, step), arrays=True) == [record] * 3


@pytest.mark.parametrize("step", [1, 1000])
def test_a_record_is_named_by_the_line_where_it_starts(step):
    stream = Trickle('\n{"a":\n1}\n\n{}{}\n{"b":\n\n2}', step)
    places = [place for place, _ in json_records(stream, "a", Job())]
    assert places == ["a, line 2", "a, line 5", "a, line 5", "a, line 6"]


def test_an_array_that_is_cut_off_anywhere_is_refused():
    whole = json.dumps([{"text": "a"}, "b", [{"role": "user"}]])
    for end in range(1, len(whole)):
        with pytest.raises(InputError, match="not valid JSON"):
            values_in(io.StringIO(whole[:end]), arrays=True)


def test_a_record_at_the_limit_is_read_and_a_longer_one_is_refused():
    longest = "a" * (MAX_RECORD - len('""'))
    stream = io.TextIOWrapper(io.BytesIO(f'"{longest}"\n"{longest}a"\n'.encode()))
    records = json_records(stream, "a", Job())
    assert len(next(records)[1]) == len(longest)
    with pytest.raises(InputError, match="line 2: over 32 MiB"):
        next(records)


def test_the_limit_is_for_each_record_of_an_array_and_not_for_all_of_them():
    texts = ["😀" + "word " * 200_000] * 6
    assert (
        values_in(io.StringIO(json.dumps(texts, ensure_ascii=False)), SMALL, arrays=True) == texts
    )
    with pytest.raises(InputError, match=f"record 2: {TOO_LARGE}"):
        values_in(
            io.StringIO(json.dumps(["a", "".join(texts)], ensure_ascii=False)), SMALL, arrays=True
        )


def test_parquet_rows_streamed_replies_and_entries_of_a_servers_log_have_the_limit_too():
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "a" * 9 * MIB]}), "a.parquet")
    lines(WHOLE, *[CHUNKS[1] | {"padding": "a" * MIB}] * 42, name="chunks.jsonl")
    put(
        "server.log",
        "srv    load_model: loading\nsrv  log: request: {\n" + f" {'[],' * 999}\n" * 600,
    )
    for name, place in (
        ("a.parquet", "row 2"),
        ("chunks.jsonl", "line 2"),
        ("server.log", "line 2"),
    ):
        with pytest.raises(InputError, match=f"{place}: {TOO_LARGE}"):
            documents(name, job=SMALL)


def test_broken_json_early_in_a_long_file_is_not_taken_for_a_long_record():
    put("a.jsonl", '{"text": oops}\n' + '{"text": "a"}\n' * 200_000)
    with pytest.raises(InputError, match=r"line 1: not valid JSON \(Expecting value\)"):
        documents("a.jsonl", job=SMALL)


def peak_to_read(path):
    """Return the peak of memory until the first tokens come, and the refusal if there is one."""
    tokenizer = tokenizer_with(BARE)
    tokenizer.encode("warm")
    tracemalloc.start()
    try:
        next(read_tokens(Corpus((Path(path),)), tokenizer, SMALL))
        return tracemalloc.get_traced_memory()[1], None
    except InputError as error:
        return tracemalloc.get_traced_memory()[1], str(error)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "form",
    [
        "wide characters",
        pytest.param("one long message", marks=pytest.mark.long),
        pytest.param("many messages", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("scale", [1, 4])
def test_a_record_is_read_or_refused_within_its_share_of_memory(form, scale):
    peak, refused = peak_to_read(lines({"messages": CHATS[form](scale)}))
    assert peak < ALLOWED
    assert refused is None if scale == 1 else TOO_LARGE in refused


@pytest.mark.parametrize(
    "words",
    [
        ("profile", "-o", "p", "--corpus"),
        ("profile", "-o", "p", "--calibrate"),
        ("repack", "--cluster-ngrams", "--corpus"),
        ("verify", str(FIXTURE), "--text"),
    ],
    ids=lambda words: words[0] + words[-1],
)
def test_every_command_holds_a_record_to_max_memory(model, words):
    log = lines({"messages": CHATS["wide characters"](8)})
    message = refusal(words[0], model, *words[1:], log, "--max-memory", "400MiB")
    assert f"line 1: {TOO_LARGE}" in message
