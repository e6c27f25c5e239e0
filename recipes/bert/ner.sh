#!/usr/bin/env bash
# BERT on CoNLL-2003, fine-tuned and as frozen features. Usage: ner.sh DATA OUT [MODEL]
# DATA holds eng.train, eng.testa and eng.testb (clips.uantwerpen.be/conll2003/ner).
# SIZE is base or large. The paper gives no settings for this task, and averages five runs.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bert/settings.sh"
begin conll2003 bert "google-bert/bert-$size-cased" "$@"

task=(--dataset conll2003 --context document --model "$model"
    --train "$data/eng.train" --valid "$data/eng.testa")
train finetune "$out/tuned" "${task[@]}" "${finetuning[@]}" --lr 3e-5 --total-batch-size 4 \
    --max-epoch 4
report "BERT-$size, NER dev F1" "$(tool best f1 "$out/tuned")" "$(for_size 96.4 96.6)"
predict "$out/testb.jsonl" --model "$out/tuned" --input "$data/eng.testb"
report "BERT-$size, NER test F1" \
    "$(scored f1 --dataset conll2003 --sys "$out/testb.jsonl" --ref "$data/eng.testb")" \
    "$(for_size 92.4 92.8)"

train finetune "$out/frozen" "${task[@]}" --feature-based --total-batch-size 4
report "BERT-$size frozen, NER dev F1" "$(tool best f1 "$out/frozen")" "$(for_size 96.1 none)"
