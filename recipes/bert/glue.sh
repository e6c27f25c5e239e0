#!/usr/bin/env bash
# BERT on GLUE, at the best of four learning rates. Usage: glue.sh DATA OUT [MODEL]
# DATA is GLUE's download (gluebenchmark.com). TASKS="RTE CoLA" chooses tasks. SIZE is base or large.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bert/settings.sh"
begin glue bert "$published_bert" "$@"

while read -ru 3 task metric base large; do
    wanted "$task" "${TASKS:-}" || continue
    prepare_glue "$task"
    search_rate "$out/$task" "$metric" "$out/$task-data" --model "$model"
    best=$(tool best-run "$metric" "$out/$task"-?e-5)
    ours=$(tool best "$metric" "$best")
    [[ $task != MNLI ]] || ours+=/$(mismatched "$best")
    report "BERT-$size, $task dev $metric" "$ours" "$(for_size "$base" "$large") on test"
done 3<< TABLE
MNLI  accuracy 84.6/83.4 86.7/85.9
QQP   f1       71.2      72.1
QNLI  accuracy 90.5      92.7
SST-2 accuracy 93.5      94.9
CoLA  matthews 52.1      60.5
STS-B spearman 85.8      86.5
MRPC  f1       88.9      89.3
RTE   accuracy 66.4      70.1
TABLE
