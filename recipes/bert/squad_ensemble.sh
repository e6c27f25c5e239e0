#!/usr/bin/env bash
# BERT on SQuAD 1.1 after TriviaQA, alone and as an ensemble of seven seeds.
# Usage: squad_ensemble.sh DATA OUT [MODEL]
# DATA is as for squad.sh, with triviaqa.json: TriviaQA (nlp.cs.washington.edu/triviaqa) as its own
# convert_to_squad_format.py writes it. The paper's members also differ in their pre-training.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bert/settings.sh"
begin squad bert "$published_bert" "$@"

settings=("${finetuning[@]}" --lr 5e-5 --total-batch-size 32) members=()
train finetune "$out/triviaqa" --dataset squad --model "$model" --train "$data/triviaqa.json" \
    "${settings[@]}" --max-epoch 2
for seed in 1 2 3 4 5 6 7; do
    squad "seed$seed" 1.1 "$out/triviaqa" "${settings[@]}" --max-epoch 3 --seed $seed
    members+=(--model "$out/seed$seed")
done
report "BERT-$size after TriviaQA, SQuAD 1.1 dev EM/F1" \
    "$(tool best exact_match/f1 "$out/seed1")" "85.1/91.8 on test, large"
predict "$out/ensemble.jsonl" "${members[@]}" --input "$data/dev-v1.1.json"
report "The ensemble, dev EM/F1" "$(scored exact_match/f1 --dataset squad \
    --sys "$out/ensemble.jsonl" --ref "$data/dev-v1.1.json")" "87.4/93.2 on test, large"
