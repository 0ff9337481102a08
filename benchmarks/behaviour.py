"""The behaviour level of `verify` against llama-perplexity, on a model and a Q4_0 copy of it.

    python -m benchmarks.behaviour

One is Granite. The other is SmolLM2 with Qwen's 151,936 tokens, where logits are most of the work.
"""

import numpy as np

from benchmarks.common import GGUFKIT, WORK, remove, timed, verdict
from ggufkit.container.metadata import u32
from oracles import llama_cpp, models
from tests.helpers import HELD_OUT, parts_of, write_gguf


def with_many_tokens():
    keys, tensors = parts_of(models.gguf("smollm2"))
    own, _ = parts_of(llama_cpp.vocabulary("qwen2"))
    keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
    keys |= {key: value for key, value in own.items() if key.startswith("tokenizer.")}
    kind, (width, _), data = tensors["token_embd.weight"]
    tokens = keys["tokenizer.ggml.tokens"].count
    rows = np.resize(np.frombuffer(data, np.float16), (tokens, width))
    tensors["token_embd.weight"] = kind, (width, tokens), rows.tobytes()
    return write_gguf(
        WORK / "behaviour-f16.gguf", keys | {"llama.vocab_size": u32(tokens)}, tensors
    )


def compare(label, source):
    timed(llama_cpp.tool("quantize"), source, copy := WORK / "behaviour-q4.gguf", "Q4_0")
    peer = (llama_cpp.tool("perplexity"), "-f", HELD_OUT, "-c", 512, "--chunks", 4, "-m")
    theirs = [timed(*peer, model) for model in (source, copy)]
    levels = ("--skip", "structure", "--skip", "data", "--max-kld", 100)
    ours = timed(*GGUFKIT, "verify", source, copy, "--text", HELD_OUT, *levels)
    print(f"llama-perplexity: F16 {theirs[0]}; Q4_0 {theirs[1]}\nverify, both: {ours}")
    verdict(label, ours.seconds / sum(each.seconds for each in theirs), at_most=1.5)


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    compare("Granite", models.gguf("granite"))
    compare("151,936 tokens", with_many_tokens())
    remove("behaviour")
