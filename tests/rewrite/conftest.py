import pytest

from tests.helpers import run


@pytest.fixture(scope="session")
def synthetic(synthetic, tmp_path_factory):
    """The shared synthetic models, and a Qwen with a far smaller table. Do not change them."""
    path = tmp_path_factory.mktemp("small") / "small-qwen.gguf"
    run("synth", "-o", path, "--rows-per-head", 3000)
    return synthetic | {"small-qwen": path}
