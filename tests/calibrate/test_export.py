import json
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import imatrix_for, moe_model, refusal, run

COUNTS = np.array([900, 0, 5000, 40, 3000, 7, 2000, 53])


@pytest.fixture(autouse=True)
def counted():
    """Write m.gguf: two layers, the second with experts of twice the size, and an MTP block."""
    model = moe_model(widths=(64, 128, 64), mtp=1)
    run("repack", model, "--imatrix", imatrix_for(model, counts=COUNTS), "-o", "m.gguf")


def exported(form, *options):
    run("export", "m.gguf", "--format", form, *options, "-o", "out", "--force")
    return Path("out").read_bytes()


def expected_order():
    pairs = [(layer, expert) for layer in range(2) for expert in range(8)]
    return sorted(pairs, key=lambda pair: -(COUNTS[pair[1]] + 1) / (1 + pair[0]))


@pytest.mark.parametrize(("options", "layers"), [((), 2), (("--layers", 3), 3)])
def test_strp_ranks_every_pair_with_or_without_mtp_blocks(options, layers):
    data, count = exported("STRP", *options), 8 * layers
    assert struct.unpack_from("<4s5I", data) == (b"STRP", 1, layers, 8, count, count)
    pairs = list(struct.iter_unpack("<HH", data[24 : 24 + 4 * count]))
    assert pairs == expected_order() + [(2, expert) for expert in range(8)] * (layers - 2)
    ranks = np.frombuffer(data[24 + 4 * count :], "<i4").reshape(layers, 8)
    assert [ranks[pair] for pair in pairs] == list(range(count))


def test_ds4_lists_used_experts_in_order():
    first, *lines = exported("ds4").decode().splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert first == "# ds4 expert hotlist v1"
    wanted = [(*pair, COUNTS[pair[1]]) for pair in expected_order() if COUNTS[pair[1]]]
    assert [tuple(map(int, row[:3])) for row in rows] == wanted
    assert sum(float(row[3]) for row in rows) == pytest.approx(4, abs=0.01)


def test_csv_is_a_trace_with_the_same_counts():
    rows = np.array([line.split(",") for line in exported("csv").decode().splitlines()], int)
    assert rows[:, 0].min() == 0 and (rows[:, 2] != rows[:, 3]).all()
    for layer in range(2):
        assert np.array_equal(np.bincount(rows[rows[:, 1] == layer, 2:].ravel()), COUNTS)


def test_json_holds_the_order_with_counts_and_sizes():
    document = json.loads(exported("json"))
    assert (document["version"], document["tokens"]) == (1, 5500)
    assert [(each["layer"], each["expert"]) for each in document["fill_order"]] == expected_order()
    assert document["fill_order"][0] == {"layer": 0, "expert": 2, "count": 5000, "size": 131072}


def test_an_export_that_cannot_be_made_is_refused():
    assert "no expert counts" in refusal("export", "moe.gguf", "--format", "ds4", "-o", "out")
    assert "3 with its MTP" in refusal(
        "export", "m.gguf", "--format=strp", "--layers=1", "-o", "out"
    )
    assert "is an input" in refusal("export", "m.gguf", "--format=csv", "-o", "m.gguf", "--force")
