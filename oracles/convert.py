"""llama.cpp's converter, made to accept our small home-grown checkpoints.

Run it with the interpreter of `oracles.models.torch_python`; arguments go to the converter.
"""

import runpy
import sys

from oracles import llama_cpp

sys.path[:0] = [str(llama_cpp.source()), str(llama_cpp.source() / "gguf-py")]

from conversion.base import ModelBase, TextModel  # noqa: E402

_load_hparams = ModelBase.load_hparams


def load_hparams(*arguments, **options):
    # transformers says "indexed_attention"; the converter silently drops the indexer unless it
    # reads "full_attention".
    hparams = _load_hparams(*arguments, **options)
    if kinds := hparams.get("layer_types"):
        hparams["layer_types"] = [kind.replace("indexed_", "full_") for kind in kinds]
    return hparams


ModelBase.load_hparams = staticmethod(load_hparams)
# The converter knows pre-tokenizers by a hash of known vocabularies. Ours use Qwen 3.5's.
TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen35"
runpy.run_path(str(llama_cpp.source() / "convert_hf_to_gguf.py"), run_name="__main__")
