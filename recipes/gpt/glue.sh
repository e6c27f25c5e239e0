#!/usr/bin/env bash
# GPT on eight GLUE tasks. Usage: glue.sh DATA OUT [MODEL]
# DATA is GLUE's download (gluebenchmark.com). TASKS="RTE CoLA" chooses tasks.
# VARIANT is full, no-auxiliary or no-pretraining.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/gpt/settings.sh"
begin glue gpt "$published_gpt" "$@"

variant=${VARIANT:-full}
case $variant in
    full) start=(--model "$model") column=0 ;;
    no-auxiliary) start=(--model "$model" --lm-weight 0) column=1 ;;
    no-pretraining) start=(--arch gpt) column=2 ;;
    *) echo "unknown VARIANT $variant" >&2 && exit 2 ;;
esac

while read -ru 3 task metric figures; do
    wanted "$task" "${TASKS:-}" || continue
    read -ra published <<< "$figures"
    prepare_glue "$task"
    run=$out/$task-$variant
    train finetune "$run" "$out/$task-data" "${start[@]}" "${settings[@]}"         --best-checkpoint-metric "$metric"
    ours=$(tool best "$metric" "$run")
    [[ $task != MNLI ]] || ours+=/$(mismatched "$run")
    report "GPT ($variant), $task dev $metric" "$ours" "${published[column]} on test"
done 3<< TABLE
MNLI  accuracy 82.1/81.4 81.1 75.7
QNLI  accuracy 88.1      86.9 71.2
RTE   accuracy 56.0      54.4 53.8
MRPC  f1       82.3      84.9 79.4
QQP   f1       70.3      69.8 65.5
STS-B pearson  82.0      83.2 30.9
CoLA  matthews 45.4      47.9 18.9
SST-2 accuracy 91.3      92.0 84.0
TABLE
