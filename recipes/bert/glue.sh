#!/usr/bin/env bash
# BERT on GLUE (Table 1), at the best of four learning rates, with the files for a submission.
# DATA is GLUE's download (gluebenchmark.com). TASKS="RTE CoLA" chooses tasks. SIZE is large, or base.
# The large model is unstable on the small sets, so there it starts again with each of the SEEDS.
# shellcheck source=settings.sh
source "$(dirname "$0")/settings.sh"
begin glue bert "$published_bert" "$@"

# submit NAME DATASET RUN
submit() {
    has "$2" test || return 0
    step mkdir -p "$out/submission"
    predict "$out/$1.tsv" --model "$out/$3" --dataset "$2" --input "$(path "$2" test)" --format glue
    step cp "$out/$1.tsv" "$out/submission/"
}

figures=""
while read -ru 3 task metric amount base large; do
    wanted "$task" "${TASKS:-}" || continue
    seeds=1
    [[ $size/$amount != large/small ]] || seeds=${SEEDS:-1 2 3 4 5}
    tune "$task" "glue/$task" --model "$model" "${for_glue_at_any_rate[@]}" \
        "$(over lr "${RATES:-5e-5 4e-5 3e-5 2e-5}")" "$(over seed "$seeds")" \
        --best-checkpoint-metric "$metric"
    run=$(best_run "$task")
    figure=$(glue_score "$run" "$task" "$metric")
    figures+=" $figure"
    report "BERT-$size" "$task dev $metric" "$figure" "$(for_size "$base" "$large")"
    submit "${task/MNLI/MNLI-m}" "glue/$task" "$run"
    if [[ $task == MNLI ]]; then
        submit MNLI-mm glue/MNLI-mm "$run"
        submit AX glue/AX "$run"
    fi
done 3<< TABLE
MNLI  accuracy large 84.6/83.4 86.7/85.9
QQP   f1       large 71.2      72.1
QNLI  accuracy large 90.5      92.7
SST-2 accuracy large 93.5      94.9
CoLA  matthews small 52.1      60.5
STS-B spearman small 85.8      86.5
MRPC  f1       small 88.9      89.3
RTE   accuracy small 66.4      70.1
TABLE
differs "The published figures are on GLUE's test sets. To get yours, zip the files in submission/" \
    "and send them to gluebenchmark.com."
if [[ -z ${TASKS:-} ]]; then
    report "BERT-$size" "dev mean" "$(mean "$figures")" "$(for_size 79.6 82.1)"
    # The paper leaves WNLI out, and submits its most frequent label.
    ! has glue/WNLI test || make_file majority glue/WNLI "$(path glue/WNLI train)" \
        "$(path glue/WNLI test)" "$out/submission/WNLI.tsv"
fi
