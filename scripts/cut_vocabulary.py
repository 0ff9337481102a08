"""Copy the fixture's tokenizer into the package, as the one that `synth` uses by default."""

from ggufkit.container.header import encode_header
from ggufkit.container.model import open_model
from ggufkit.rewrite.synth import BUILT_IN_VOCABULARY
from oracles import REPOSITORY

fixture = open_model(REPOSITORY / "fixtures" / "tiny-qwen4exp.gguf")
keys = {key: value for key, value in fixture.metadata.items() if key.startswith("tokenizer.")}
BUILT_IN_VOCABULARY.write_bytes(encode_header(keys, []))
