from pathlib import Path

import pytest

from ggufkit.container.metadata import Kind, Value
from scripts import qwen_shapes

# Plans do not depend on the vocabulary, and the real one takes long to parse.
FEW_TOKENS = {"tokenizer.ggml.tokens": Value.array(Kind.STRING, map(str, range(4096)))}


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Return a function that writes a weightless Qwen model once, and links it to a path."""
    folder = tmp_path_factory.mktemp("shapes")

    def link(path, *form):
        shared = folder / "-".join(["qwen", *form])
        if not shared.exists():
            qwen_shapes.write(shared, *form, keys=FEW_TOKENS)
        path.hardlink_to(shared)
        return path

    return link


@pytest.fixture
def qwen(shapes):
    """Qwen3.8-Flash-Next's shapes: 70 GiB of experts, 4.3 of dense weights, an unpaged table."""
    return shapes(Path("qwen.gguf"))
