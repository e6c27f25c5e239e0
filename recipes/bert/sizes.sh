#!/usr/bin/env bash
# Pre-trains BERT in six sizes, and tunes each with five SEEDS (Table 6).
# DATA holds corpus/, whose last file is held out, and glue/. TASKS=MRPC chooses tasks.
# shellcheck source=settings.sh
source "$(dirname "$0")/settings.sh"
begin . bert "" "$@"

HOLD_OUT=1 use_books_and_wikipedia
model=$tokenizer
while read -ru 3 layers width heads perplexity mnli mrpc sst; do
    name=L$layers-H$width-A$heads
    pretrain "$name" --arch bert-base --layers "$layers" --width "$width" --heads "$heads" \
        "${pretraining[@]}"
    report "$name" "held-out masked perplexity" "$(best perplexity "$name")" "$perplexity"
    for each in "MNLI=$mnli" "MRPC=$mrpc" "SST-2=$sst"; do
        task=${each%=*}
        wanted "$task" "${TASKS:-}" || continue
        tune "$name-$task" "glue/$task" --model "$out/$name" "${for_glue[@]}" \
            "$(over seed "${SEEDS:-1 2 3 4 5}")" --best-checkpoint-metric accuracy
        report "$name" "$task dev accuracy" "$(mean_of "$name-$task")" "${each#*=}"
    done
done 3<< TABLE
 3  768 12 5.84 77.9 79.8 88.4
 6  768  3 5.24 80.6 82.2 90.7
 6  768 12 4.68 81.9 84.8 91.3
12  768 12 3.99 84.4 86.7 92.9
12 1024 16 3.54 85.7 86.9 93.3
24 1024 16 3.23 86.6 87.8 93.7
TABLE
