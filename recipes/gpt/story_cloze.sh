#!/usr/bin/env bash
# GPT on the Story Cloze Test. Usage: story_cloze.sh DATA OUT [MODEL]
# DATA holds the two spring 2016 CSV files (cs.rochester.edu/nlp/rocstories). As in the authors'
# code, four fifths of the validation set are trained on.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/gpt/settings.sh"
begin story_cloze gpt "$published_gpt" "$@"

stories=("$data"/*_val.csv) test=("$data"/*_test.csv)
awk 'NR == 1 || NR % 5' "${stories[0]}" > "$out/train.csv"
awk 'NR == 1 || !(NR % 5)' "${stories[0]}" > "$out/valid.csv"
train finetune "$out/cloze" --dataset story-cloze --model "$model" "${settings[@]}"     --train "$out/train.csv" --valid "$out/valid.csv"
predict "$out/test.jsonl" --model "$out/cloze" --input "${test[0]}"
report "GPT, Story Cloze test accuracy"     "$(scored accuracy --dataset story-cloze --sys "$out/test.jsonl" --ref "${test[0]}")" 86.5
