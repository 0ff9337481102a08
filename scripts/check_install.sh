#!/usr/bin/env bash
# Installs ggufkit as users do, and runs the main jobs from an empty folder.
# llama.cpp and the models are the interop tests' own, and are built or fetched only if missing.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
oracle() {
    (cd "$repository" && .venv/bin/python -c "from oracles import llama_cpp, models; print($1)")
}
completion=$(oracle 'llama_cpp.tool("completion")')
granite=$(oracle 'models.quantized("granite", "Q4_K_M")')
small=$(oracle 'models.gguf("smollm2")')
prompt=(-p 'The capital of France is' -n 8 -c 256 --temp 0 -no-cnv)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Each build gets a new copy of zig, which would take minutes to compile the systems' C libraries again.
ZIG_LIB_DIR=$(oracle '__import__("ziglang").__path__[0]')/lib
export ZIG_LIB_DIR ZIG_GLOBAL_CACHE_DIR=${XDG_CACHE_HOME:-$HOME/.cache}/zig XDG_CACHE_HOME=$scratch/cache

# Users have no compiler, so the PATH holds only these programs.
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
mkdir "$scratch/bin"
for program in awk cmp git grep ln mktemp rm sh stat tail uname; do
    ln -s "$(command -v "$program")" "$scratch/bin"
done
converter=$(oracle 'llama_cpp.source()')
PATH=$scratch/env/bin:$scratch/bin

fail() {
    echo "error: $1" >&2
    tail -n 20 log >&2
    exit 1
}

# The experts take 0.7 GiB, so a cache of 0.2 both hits and misses.
stream() {
    "$completion" -m "$granite" --no-repack "${prompt[@]}" < /dev/null > stock 2> log ||
        fail "llama.cpp does not run Granite"
    ggufkit exec "$granite" --cache-gib 0.2 --stats -- "$completion" "${prompt[@]}" \
        < /dev/null > streamed 2> log || fail "ggufkit exec does not run Granite"
    awk '/, in a cache of/ { cached = 1 } /^  hit rate/ { hits = $3 } /^  read / { read = $2 }
        END { exit !(cached && hits > 0 && hits < 100 && read > 0) }' log ||
        fail "Granite's experts were not streamed"
    grep -q Paris stock && cmp stock streamed || fail "Granite's answer is not the stock one"
}

quantize() {
    local budget=$((110 << 20)) size
    ggufkit quantize "$small" --size "$budget" -o sized.gguf
    size=$(stat -c %s sized.gguf)
    "$completion" -m sized.gguf "${prompt[@]}" < /dev/null > answer 2> log && grep -q Paris answer ||
        fail "the quantized model does not answer"
    ((size <= budget && size > budget * 98 / 100)) || fail "$size bytes miss the size $budget"
}

check() {
    "$python" -m venv --clear "$scratch/env"
    pip install --quiet "$1"
    cd "$(mktemp -d -p "$scratch")"
    ggufkit synth -o model.gguf --rows-per-head 8000
    ggufkit plan --ram-gib 8 --layout hdd
    ggufkit repack --cluster-ngrams model.gguf
    ggufkit split --ram-gib 32
    ggufkit verify model.gguf model-repack-split-*.gguf
    ggufkit validate . --target llama.cpp
    ggufkit exec . -- sh -c 'grep -q libggufkit-bridge /proc/$$/maps'
    python -c 'import importlib.resources as r; assert r.files("ggufkit").joinpath("py.typed").is_file()'
    stream
    quantize
    echo "$1 works"
}

# The README's set-up. The extra brings an older `tokenizers`, which calibrating then uses.
# torch is held to the oracles' version, which needs no GPU libraries where it is the CPU build.
convert() {
    git clone --quiet "$1" "$scratch/clone"
    (cd "$scratch/clone" && pip uninstall --quiet --yes ggufkit && pip install --quiet '.[convert]' torch==2.13.0)
    cd "$(mktemp -d -p "$scratch")"
    stream
    ln -s "$converter" llama.cpp
    HOME=$PWD ggufkit quantize hf://HuggingFaceTB/SmolLM2-135M-Instruct Q5_0 \
        --calibrate auto --calibrate-tokens 1k -o q.gguf
    "$completion" -m q.gguf "${prompt[@]}" < /dev/null > answer 2> log && grep -q Paris answer ||
        fail "the converted model does not answer"
    echo "the convert extra works"
}

"$python" -m venv "$scratch/builder"
"$scratch/builder/bin/pip" wheel --quiet --no-deps --wheel-dir "$scratch" "$repository"
[[ $("$python" -m zipfile --list "$scratch"/ggufkit-*.whl | grep -c 'built/.*/.*ggufkit-bridge') == 3 ]]
check "$scratch"/ggufkit-*.whl
check "git+file://$repository"
convert "$repository"
