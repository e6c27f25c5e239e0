#!/usr/bin/env bash
# BART on ELI5. Usage: eli5.sh DATA OUT [MODEL]
# DATA holds train, val and test, each as .source (the question, then its support document) and
# .target (github.com/facebookresearch/ELI5). The paper gives no settings; these are CNN/DM's.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin eli5 bart "$published_bart" "$@"

pairs_in "$data"
train finetune "$out/bart" --dataset eli5 --model "$model" "${pairs[@]}" "${text_to_text[@]}" \
    --total-tokens 65536 --max-update 20000
search_decoding "$out/bart" "100 300 1.0" "150 400 1.0" "200 500 1.0"
generate "$out/test.txt" --model "$out/bart" --input "$data/test.source" "${decoding[@]}"
report "BART, ELI5 ROUGE-1/2/L" "$(rouge "$out/test.txt" "$data/test.target")" 30.6/6.2/24.3
