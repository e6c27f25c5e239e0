#!/usr/bin/env bash
# GPT on SNLI and SciTail. Usage: nli.sh DATA OUT [MODEL]
# DATA holds snli_1.0/ (nlp.stanford.edu/projects/snli) and SciTailV1.1/ (allenai.org/data/scitail).
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/gpt/settings.sh"
begin nli gpt "$published_gpt" "$@"

while read -ru 3 name prefix suffix published; do
    wanted "$name" "${TASKS:-}" || continue
    train finetune "$out/$name" --dataset "$name" --model "$model" "${settings[@]}"         --train "$data/${prefix}_train.$suffix" --valid "$data/${prefix}_dev.$suffix"
    test=$data/${prefix}_test.$suffix
    predict "$out/$name.jsonl" --model "$out/$name" --input "$test"
    report "GPT, $name test accuracy"         "$(scored accuracy --dataset "$name" --sys "$out/$name.jsonl" --ref "$test")" "$published"
done 3<< TABLE
SNLI    snli_1.0/snli_1.0                  jsonl 89.9
SciTail SciTailV1.1/tsv_format/scitail_1.0 tsv   88.3
TABLE
