#!/usr/bin/env bash
# BART on CNN/DailyMail. Usage: cnn_dm.sh DATA OUT [MODEL]
# DATA holds train, val and test, each as .source and .target, cased and untokenised: the split of
# github.com/abisee/cnn-dailymail, prepared as for fairseq.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin cnn_dm bart "$published_bart" "$@"

tool lead 3 < "$data/test.source" > "$out/lead-3.txt"
report "Lead-3, ROUGE-1/2/L" "$(rouge "$out/lead-3.txt" "$data/test.target")" 40.42/17.62/36.67

pairs_in "$data"
train finetune "$out/bart" --dataset cnn-dm --model "$model" "${pairs[@]}" "${text_to_text[@]}" \
    --total-tokens 65536 --max-update 20000 --no-repeat-ngram 3
search_decoding "$out/bart" "55 140 2.0" "55 140 1.0" "45 120 2.0" "65 160 2.0"
generate "$out/test.txt" --model "$out/bart" --input "$data/test.source" "${decoding[@]}"
report "BART, ROUGE-1/2/L" "$(rouge "$out/test.txt" "$data/test.target")" 44.16/21.28/40.90
