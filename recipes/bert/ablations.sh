#!/usr/bin/env bash
# Pre-trains BERT-base without next-sentence prediction, and left to right; then fine-tunes each.
# Usage: ablations.sh DATA OUT
# DATA holds corpus/, glue/ and squad/, as pretrain.sh, glue.sh and squad.sh take them.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bert/settings.sh"
begin . bert "" "$@"
glue=$data/glue squad=$data/squad model=$out/data

prepare "$out/data" --train "$data/corpus" --encoding auto --tokenizer-type wordpiece \
    --vocab-size 30522
train pretrain "$out/no-nsp" "$out/data" --arch bert-base "${pretraining[@]}" --sentence-task none
train pretrain "$out/ltr" "$out/data" --arch bert-base "${pretraining[@]}" --task causal-lm

while read -ru 3 name start head figures; do
    read -ra published <<< "$figures"
    for task in MNLI QNLI MRPC SST-2; do
        prepare_glue $task
        train finetune "$out/$name-$task" "$out/$task-data" --model "$out/$start" "$head" \
            "${finetuning[@]}" --lr 3e-5 --total-batch-size 32 --max-epoch 3 --max-positions 128
        report "$name, $task dev accuracy" "$(tool best accuracy "$out/$name-$task")" "${published[0]}"
        published=("${published[@]:1}")
    done
    squad "$name-squad" 1.1 "$out/$start" "$head" "${finetuning[@]}" --lr 5e-5 \
        --total-batch-size 32 --max-epoch 3
    report "$name, SQuAD dev F1" "$(tool best f1 "$out/$name-squad")" "${published[0]}"
done 3<< TABLE
no-nsp     no-nsp --seed=1 83.9 84.9 86.5 92.6 87.9
ltr        ltr    --seed=1 82.1 84.3 77.5 92.1 77.8
ltr-bilstm ltr    --bilstm 82.1 84.1 75.7 91.6 84.9
TABLE
