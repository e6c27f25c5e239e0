#!/usr/bin/env bash
# Pre-trains GPT. Usage: pretrain.sh DATA OUT
# DATA is a folder of text. The paper used BooksCorpus (Zhu et al., 2015), which is no longer
# distributed. Its last file is held out.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
begin corpus gpt "" "$@"

files=("$data"/*) options=()
for file in "${files[@]:0:${#files[@]}-1}"; do options+=(--train "$file"); done
prepare "$out/data" "${options[@]}" --valid "${files[${#files[@]} - 1]}" --encoding auto \
    --tokenizer-type bpe --vocab-size 40478
train pretrain "$out/gpt" "$out/data" --arch gpt --total-batch-size 64 --tokens-per-sample 512 \
    --max-epoch 100 --lr 2.5e-4 --warmup-updates 2000 --lr-scheduler cosine
report "GPT, held-out perplexity" "$(tool best perplexity "$out/gpt")" "18.4 on BooksCorpus"
