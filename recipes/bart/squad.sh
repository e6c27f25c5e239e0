#!/usr/bin/env bash
# BART on SQuAD 1.1 and 2.0. Usage: squad.sh DATA OUT [MODEL]
# DATA holds train-v1.1.json, dev-v1.1.json and the same for v2.0 (rajpurkar.github.io/SQuAD-explorer).
# The paper gives no settings; these are from BERT's released commands.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin squad bart "$published_bart" "$@"

for each in 1.1=88.8/94.6 2.0=86.1/89.2; do
    version=${each%=*}
    wanted "$version" "${TASKS:-}" || continue
    squad "$version" "$version" "$model" --lr 3e-5 --total-batch-size 24 --max-epoch 2
    report "BART, SQuAD $version dev EM/F1" "$(tool best exact_match/f1 "$out/$version")" "${each#*=}"
done
