"""The behaviour level of `verify` against llama-perplexity, on Granite and a Q4_0 copy of it."""

from benchmarks.common import GGUFKIT, WORK, remove, timed, verdict
from oracles import REPOSITORY, llama_cpp, models

TEXT = REPOSITORY / "fixtures" / "held-out.txt"

if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    source, copy = models.gguf("granite"), WORK / "granite-q4.gguf"
    timed(llama_cpp.tool("quantize"), source, copy, "Q4_0")
    peer = (llama_cpp.tool("perplexity"), "-f", TEXT, "-c", 512, "--chunks", 4, "-m")
    theirs = [timed(*peer, model) for model in (source, copy)]
    levels = ("--skip", "structure", "--skip", "data")
    ours = timed(*GGUFKIT, "verify", source, copy, "--text", TEXT, *levels)
    print(f"llama-perplexity: F16 {theirs[0]}; Q4_0 {theirs[1]}\nverify, both: {ours}")
    verdict("time", ours.seconds / sum(each.seconds for each in theirs), at_most=2)
    remove("granite")
