import json
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import contents, floats, refusal, run, write_gguf


@pytest.mark.parametrize(
    ("field", "value", "place"),
    [
        ("exact", "yes", "$.exact"),
        ("files", [{"name": "out.gguf", "size": "9", "blake3": ""}], "$.files[0].size"),
        ("history", [1], "$.history[0]"),
    ],
)
def test_a_field_of_the_wrong_shape_is_named(paged, field, value, place):
    path = Path("out.manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    assert place in refusal("restore", paged, "--check")


@pytest.mark.posix
def test_names_that_are_not_utf_8_survive_a_manifest():
    model = write_gguf("caf\udce9.gguf", {}, {"\udcff.weight": floats(np.ones((2, 32)))})
    run("repack", model, "--set", "k\udcfe=1", "-o", "out\udce9.gguf")
    run("restore", "out\udce9.gguf", "-o", "back")
    assert contents("back") == {model.name: model.read_bytes()}
    run("quantize", "out\udce9.gguf", "Q8_0", "-o", "q.gguf")
    run("merge", "q.gguf")
