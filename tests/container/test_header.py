import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggufkit.container.header import encode_header, read_header
from ggufkit.container.metadata import STRUCT_CODES, Kind, Value, to_text, u32
from ggufkit.container.types import TYPES
from ggufkit.errors import ModelError
from tests.helpers import FIXTURE, contents, floats, parts_of, patch, run, tensor_bytes, write_gguf

texts = st.binary(max_size=12).map(to_text)


@st.composite
def values(draw):
    kind = draw(st.sampled_from([*STRUCT_CODES, Kind.STRING]))
    if kind is Kind.STRING:
        items = texts
    else:
        size = struct.calcsize(STRUCT_CODES[kind])
        raw = st.binary(min_size=size, max_size=size)
        items = raw.map(lambda data: struct.unpack(f"<{STRUCT_CODES[kind]}", data)[0])
    if draw(st.booleans()):
        return Value.array(kind, draw(st.lists(items, max_size=4)))
    return Value.of(kind, draw(items))


@st.composite
def tensors(draw):
    kind = draw(st.sampled_from(list(TYPES.values())))
    width = kind.block * draw(st.integers(0, 3))
    shape = (width, *draw(st.lists(st.integers(1, 3), max_size=3)))
    return (
        kind.name,
        shape,
        np.random.default_rng(draw(st.integers(0, 9))).bytes(kind.nbytes(shape)),
    )


models = st.tuples(
    st.dictionaries(texts.filter(bool), values(), max_size=6),
    st.sampled_from([{}, {"general.alignment": u32(8)}, {"general.alignment": u32(128)}]),
    st.dictionaries(texts, tensors(), max_size=6),
)


@given(models)
def test_any_header_reads_back_as_written(model):
    keys, alignment, parts = model
    path = write_gguf("any.gguf", keys | alignment, parts)
    assert parts_of(path) == (keys | alignment, parts)
    assert list(read_header(path).metadata) == list(keys | alignment)


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.long)])
def test_any_model_survives_split_merge_and_restore(examples):
    cases = given(models, st.integers(0, 4000), st.binary(max_size=3))
    settings(max_examples=examples)(cases(split_merge_and_restore))()


def split_merge_and_restore(model, slack, trailer):
    keys, alignment, parts = model
    path = write_gguf("any.gguf", keys | alignment, parts)
    plain = path.read_bytes()
    path.write_bytes(plain + trailer)
    cap = 1024 + max((len(data) for _, _, data in parts.values()), default=0) + slack
    run("split", path, "--max-size", cap, "-o", "cut.gguf", "--force", "--link", "copy")
    shards = sorted(Path().glob("cut*.gguf"))
    assert all(shard.stat().st_size <= cap for shard in shards)
    run("merge", *shards, "-o", "whole.gguf", "--force", "--link", "copy")
    assert Path("whole.gguf").read_bytes().startswith(plain)
    run("restore", shards[0], "-o", "back", "--force")
    assert contents("back") == {"any.gguf": plain + trailer}


def test_the_gguf_package_reads_the_fixture_alike():
    ours, theirs = read_header(FIXTURE), gguf.GGUFReader(FIXTURE)
    for name, value in ours.metadata.items():
        assert value.decode() == theirs.fields[name].contents(), name
    assert [(t.name, list(t.shape), t.type.id, t.offset, t.nbytes) for t in ours.tensors] == [
        (t.name, t.shape.tolist(), t.tensor_type, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]
    assert encode_header(ours.metadata, ours.tensors) == FIXTURE.read_bytes()[: ours.size]


def with_fork_types():
    parts = {"a": floats(np.ones(9)), "b": floats(np.ones(3)), "c": floats(np.ones(50))}
    path = write_gguf("fork.gguf", {}, parts)
    for name in (b"a", b"c"):
        patch(path, path.read_bytes().index(name + b"\x01\0\0\0") + 13, bytes([144]))
    return path


def test_a_forks_type_is_sized_from_offsets_shown_and_copied():
    path = with_fork_types()
    assert [(t.type.name, t.nbytes) for t in read_header(path).tensors] == [
        ("type 144", 64), ("F32", 12), ("type 144", 224),
    ]  # fmt: skip
    assert "type 144" in run("inspect", path, "--tensors").stdout
    run("repack", path, "--set", "general.name=copy", "-o", "out.gguf")
    old, new = (read_header(Path(name)).tensors for name in (path, "out.gguf"))
    assert list(map(tensor_bytes, old)) == list(map(tensor_bytes, new))


def string(text):
    return struct.pack("<Q", len(text)) + text


def raw(keys=(), tensors=()):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    return header + b"".join((*keys, *tensors)) + bytes(1024)


def key(name, kind=4, payload=bytes(4)):
    return string(name) + struct.pack("<I", kind) + payload


def tensor(name, shape=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize(
    ("rule", "data"),
    [
        ("key.name", raw([key(b"")])),
        ("key.name", raw([key(b"a"), key(b"a")])),
        ("key.type", raw([key(b"a", 13)])),
        ("key.type", raw([key(b"a", 9, struct.pack("<IQ", 9, 0))])),
        ("file.alignment", raw([key(b"general.alignment", 4, struct.pack("<I", 48))])),
        ("file.alignment", raw([key(b"general.alignment", 5, struct.pack("<i", 32))])),
        ("tensor.name", raw([], [tensor(b"x" * 2000)])),
        ("tensor.name", raw([], [tensor(b"x"), tensor(b"x", offset=32)])),
        ("tensor.shape", raw([], [tensor(b"x", (1,) * 9)])),
        ("tensor.shape", raw([], [tensor(b"x", (33,), kind=2)])),
        ("tensor.shape", raw([], [tensor(b"x", (1 << 40, 1 << 40))])),
        ("tensor.offset", raw([], [tensor(b"x", offset=32)])),
        ("tensor.offset", raw([], [tensor(b"x"), tensor(b"y", offset=64)])),
        ("file.limit", raw([key(b"a", 8, struct.pack("<Q", 1 << 60))])),
        ("file.limit", raw([key(b"a", 9, struct.pack("<IQ", 8, 1 << 40))])),
        ("file.limit", b"GGUF" + struct.pack("<IQQ", 3, 1 << 50, 0)),
        ("file.limit", b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 50)),
        ("file.version", b"GGUF" + struct.pack("<IQQ", 1, 0, 0)),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_what_llama_cpp_refuses_is_refused_by_rule(rule, data):
    Path("bad.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=r"bad\.gguf") as caught:
        read_header(Path("bad.gguf"))
    assert caught.value.rule == rule
