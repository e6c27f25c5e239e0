#!/usr/bin/env bash
# BART on XSum. Usage: xsum.sh DATA OUT [MODEL]
# DATA holds train, val and test, each as .source and .target (github.com/EdinburghNLP/XSum).
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin xsum bart "$published_bart" "$@"

tool lead 1 < "$data/test.source" > "$out/lead-1.txt"
report "Lead-1, ROUGE-1/2/L" "$(rouge "$out/lead-1.txt" "$data/test.target")" 16.30/1.60/11.95

pairs_in "$data"
train finetune "$out/bart" --dataset xsum --model "$model" "${pairs[@]}" "${text_to_text[@]}" \
    --total-tokens 32768 --max-update 15000 --no-repeat-ngram 3 --min-len 10 --max-len 60
search_decoding "$out/bart" "10 60 1.0" "10 60 0.5" "10 60 2.0" "15 80 1.0"
generate "$out/test.txt" --model "$out/bart" --input "$data/test.source" "${decoding[@]}"
report "BART, ROUGE-1/2/L" "$(rouge "$out/test.txt" "$data/test.target")" 45.14/22.27/37.25
