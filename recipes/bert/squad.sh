#!/usr/bin/env bash
# BERT on SQuAD 1.1 and 2.0. Usage: squad.sh DATA OUT [MODEL]
# DATA holds train-v1.1.json, dev-v1.1.json and the same for v2.0 (rajpurkar.github.io/SQuAD-explorer).
# TASKS=1.1 chooses one. SIZE is base or large.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bert/settings.sh"
begin squad bert "$published_bert" "$@"

while read -ru 3 version batch epochs base large; do
    wanted "$version" "${TASKS:-}" || continue
    squad "$version" "$version" "$model" "${finetuning[@]}" --lr 5e-5 \
        --total-batch-size "$batch" --max-epoch "$epochs"
    report "BERT-$size, SQuAD $version dev EM/F1" "$(tool best exact_match/f1 "$out/$version")" \
        "$(for_size "$base" "$large")"
done 3<< TABLE
1.1 32 3 80.8/88.5 84.1/90.9
2.0 48 2 none      78.7/81.9
TABLE
