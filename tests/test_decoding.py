import io
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggufkit.container.model import open_model
from ggufkit.decoding import is_text, open_text
from ggufkit.errors import InputError
from ggufkit.units import MIB
from tests.helpers import CALIBRATION, refusal, run

ENGLISH = CALIBRATION.read_text()[:70_000]
FRENCH = "Le bac traverse la rivière dès l'aube, et le café est déjà prêt à côté du quai.\n"
RUSSIAN = "Паром выходит на рассвете, когда вода стоит высоко и туман ещё лежит над рекой.\n"
CHINESE = "渡船在天亮的时候出发。河水很高。雾还没有散。船上的人都在等待今天的第一班车。\n"
JAPANESE = "渡し船は夜明けに出ます。川の水は高く、霧はまだ晴れていません。\n"
LEGACY = [
    ("cp1252", FRENCH),
    ("cp1252", "\u201cIt\u2019s the ferry,\u201d she said \u2014 and it\u2019s late.\n"),
    ("cp1250", "Prom wypływa o świcie, gdy woda stoi wysoko, a mgła wciąż leży nad rzeką.\n"),
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("gbk", CHINESE),
    ("big5", "渡船在天亮的時候出發。河水很高。霧還沒有散。船上的人都在等待今天的第一班車。\n"),
    ("shift_jis", JAPANESE),
    ("euc-jp", JAPANESE),
    ("euc-kr", "나룻배는 새벽에 떠납니다. 강물은 높고 안개는 아직 걷히지 않았습니다.\n"),
]


def read(data, encoding=None):
    assert is_text(data, encoding)
    return open_text(io.BytesIO(data), "a.txt", encoding).read()


def refused(data, encoding=None):
    with pytest.raises(InputError, match=r"^a\.txt: .*--encoding") as caught:
        read(data, encoding)
    return str(caught.value)


@pytest.mark.parametrize("boundary", [1 << 16, 1 << 18, 1 << 19, 3 << 18])
@pytest.mark.parametrize("character", "é今😀")
def test_utf_8_is_utf_8_wherever_its_first_accent_lies(boundary, character):
    for offset in range(boundary - 4, boundary + 1):
        text = "a" * offset + character + " and so on"
        assert read(text.encode()) == text


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from(["", "GIF89a", "ID3", "RIFF", '<meta charset="koi8-r">', "+/v8-", "\x1b$B"]),
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from([None, "cp1251"]),
)
def test_any_valid_utf_8_is_read_as_that_whatever_is_named(start, text, named):
    assert read((start + text).encode(), named) == start + text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", [FRENCH, CHINESE.strip(), ENGLISH * 4], ids=len)
def test_a_byte_order_mark_decides(encoding, text):
    assert read(f"\ufeff{text}".encode(encoding), "cp1251") == text
    assert read(f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize(("encoding", "line"), LEGACY, ids=[name for name, _ in LEGACY])
@pytest.mark.parametrize("start", ["", ENGLISH, ENGLISH * 9], ids=len)
def test_an_ordinary_legacy_file_is_read_right_however_late_it_shows(encoding, line, start):
    text = start + line * 20
    assert read(text.encode(encoding)) == text


def test_characters_of_a_legacy_file_may_straddle_the_blocks_that_it_is_read_in():
    text = "a" + CHINESE.strip() * 12_000
    assert read(text.encode("gbk")) == text


def test_a_long_file_is_read_in_bounded_memory():
    stream = open_text(io.BytesIO((ENGLISH * 300 + FRENCH * 200_000).encode()), "a.txt")
    read(FRENCH.encode())  # so that chardet's models are loaded
    tracemalloc.start()
    try:
        assert sum(map(len, iter(lambda: stream.read(1 << 16), ""))) > 32 * MIB
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stray", [b"\xff", b"\xe9", b"\x92"])
@pytest.mark.parametrize("text", [FRENCH, RUSSIAN, CHINESE, "Only ASCII.\n"], ids=len)
@pytest.mark.parametrize("lines", [0, 1, 50_000])
def test_utf_8_with_a_stray_byte_is_refused_by_its_offset(stray, text, lines):
    before = text.encode() * lines + b"a "
    assert f"offset {len(before)} " in refused(before + stray + b" " + text.encode() * 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_is_cut_inside_a_character_is_refused_by_its_offset(encoding):
    whole = FRENCH.encode(encoding)
    assert f"offset {len(whole)} " in refused((FRENCH + "é").encode(encoding)[:-1])


@pytest.mark.parametrize("lines", [50, 9000])
@pytest.mark.parametrize("more", [FRENCH, CHINESE * 99], ids=len)
def test_a_legacy_file_that_goes_on_in_utf_8_is_refused(lines, more):
    refused(FRENCH.encode("cp1252") * lines + more.encode())


def test_russian_after_english_with_curly_quotes_is_read_right_or_refused_if_far_on():
    quoted = ENGLISH.replace("'", "\u2019")
    text = quoted + RUSSIAN * 200
    assert read(text.encode("cp1251")) == text
    refused((quoted * 8 + text).encode("cp1251"))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "café"), ("cp1251", "I said да"), ("cp1252", "é" * 999)],
    ids=range(3),
)
def test_too_little_evidence_is_refused_and_naming_the_encoding_then_works(encoding, text):
    refused(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


@pytest.mark.parametrize("encoding", ["iso2022_jp", "utf-16-le", "utf-32-be"])
def test_an_encoding_that_is_not_built_on_ascii_can_be_named(encoding):
    assert read(JAPANESE.encode(encoding), encoding) == JAPANESE
    assert read(ENGLISH.encode(), encoding) == ENGLISH


def test_a_named_encoding_is_strict_too():
    assert "offset 4 is not valid cp1252" in refused(b"caf\xe9\x81", "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_nul_does_not_make_a_text_binary(encoding):
    text = FRENCH * 9 + "\0" + FRENCH
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_key_is_set_from_a_file_however_that_was_saved(toy, encoding):
    Path("about.txt").write_bytes((FRENCH * 3).encode(encoding))
    run("repack", toy, "--set", "general.description=@about.txt", "-o", "out.gguf")
    assert open_model(Path("out.gguf")).keys.text("general.description") == FRENCH * 3


def test_a_key_is_not_set_from_a_doubtful_file_until_its_encoding_is_named(toy):
    Path("about.txt").write_bytes(b"caf\xe9")
    words = ("repack", toy, "--set", "general.description=@about.txt", "-o", "out.gguf")
    assert "about.txt: the byte at offset 3" in refusal(*words)
    run(*words, "--encoding", "latin-1")
    assert open_model(Path("out.gguf")).keys.text("general.description") == "café"
