#!/usr/bin/env bash
# What ggufkit does best, on the small trained model in fixtures/. It writes into demo/.
# A folder that is given comes first on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=${1:+$1:}$PWD/.venv/bin:$PATH
rm -rf demo && mkdir demo
python -m scripts.qwen_shapes demo/qwen.gguf
cd demo
ln -s ../fixtures/tiny-qwen4exp.gguf model.gguf
ln -s ../fixtures/calibration.txt ../fixtures/held-out.txt .

heading() { printf '\n== %s\n' "$1"; }
show() { echo "\$ $*" && "$@" < /dev/null; }
# What a command says on the way is kept in demo/log.
quietly() { echo "\$ $*" && { "$@" >> log 2>&1 || { tail -n 5 log >&2 && false; }; }; }

heading "A plan from headers alone: a weightless file with the shapes of a 101 GiB model, in 32 GiB"
show ggufkit plan qwen.gguf --ram-gib 32 --vram-gib 0 --layout nvme
rm qwen.gguf

heading "Less loss for the same size: llama-quantize's mix with an imatrix, against a calibration"
quietly ggufkit profile model.gguf --calibrate calibration.txt -o measured.profile
quietly ggufkit export model.gguf --profile measured.profile --format imatrix -o imatrix.gguf
quietly ggufkit quantize model.gguf Q3_K_M --imatrix imatrix.gguf --table-type keep -o Q3_K_M.gguf
quietly ggufkit quantize model.gguf --size $(($(wc -c < Q3_K_M.gguf))) --table-type keep \
    --profile measured.profile --calibrate calibration.txt -o calibrated.gguf
show ggufkit verify model.gguf Q3_K_M.gguf calibrated.gguf --text held-out.txt --markdown --table-only 2>> log

heading "The same text from llama.cpp, with room for only half of the experts"
prompt=(-p "It was" -n 48 --temp 0 -no-cnv --no-repack)
if ! llama-completion -m model.gguf "${prompt[@]}" < /dev/null > stock.txt 2>> log; then
    echo "This part needs a current llama.cpp on the PATH. Install one, and run the demo again."
    exit
fi
echo "\$ ggufkit exec model.gguf --cache-gib 0.0011 --stats -- llama-completion -p 'It was' ${prompt[*]:2}"
ggufkit exec model.gguf --cache-gib 0.0011 --stats -- llama-completion "${prompt[@]}" \
    < /dev/null 2> streamed.log | tee streamed.txt
grep -A 5 'in a cache of' streamed.log
cmp stock.txt streamed.txt
echo "Stock llama.cpp writes the same. For the speed on a large model, see docs/benchmarks.md."
