#!/usr/bin/env bash
# BERT on CoNLL-2003, fine-tuned and as frozen features (Table 7). SIZE is large, or base.
# DATA holds eng.train, eng.testa and eng.testb (clips.uantwerpen.be/conll2003/ner).
# Each figure is the mean over five SEEDS. ROWS="tuned frozen" chooses rows.
# shellcheck source=settings.sh
source "$(dirname "$0")/settings.sh"
begin conll2003 bert "google-bert/bert-$size-cased" "$@"

seeds=${SEEDS:-1 2 3 4 5}
# The paper takes features from the base model alone.
for_features=${model/#google-bert\/bert-large-cased/google-bert/bert-base-cased}
while read -ru 3 name base large title options; do
    wanted "$name" "${ROWS:-}" || continue
    read -ra settings <<< "${for_ner[*]} --feature-based $options"
    test="" start=$model own=$size
    if [[ $name == tuned ]]; then
        settings=("${for_tuned_ner[@]}")
    elif [[ $for_features != "$model" ]]; then
        name=base-$name start=$for_features own=base
    fi
    tune "$name-seeds" conll2003 --model "$start" "${settings[@]}" "$(over seed "$seeds")"
    row="BERT-$own ${title//_/ }"
    report "$row" "NER dev F1" "$(mean_of "$name-seeds")" "$(size=$own for_size "$base" "$large")"
    [[ $name == tuned ]] || continue
    for seed in $seeds; do
        test+=" $(evaluate f1 "testb-$seed.jsonl" conll2003 test --model "$out/$name-seeds/seed=$seed")"
    done
    report "$row" "NER test F1" "$(mean "$test")" "$(for_size 92.4 92.8)"
done 3<< TABLE
tuned          96.4 96.6 fine-tuned
embeddings     91.0 none embeddings                --feature-layers 0
second-to-last 95.6 none second-to-last_layer      --feature-layers -2
last           94.9 none last_layer                --feature-layers -1
sum-of-four    95.9 none weighted_sum_of_last_four --weighted-sum
frozen         96.1 none last_four_side_by_side
sum-of-all     95.5 none weighted_sum_of_all       --weighted-sum --feature-layers all
TABLE
differs "The paper chose its settings on the dev set, and does not give them."
is_local conll2003 || differs "The hub's copy marks no documents, so a context may span two."
