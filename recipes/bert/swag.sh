#!/usr/bin/env bash
# BERT on SWAG. Usage: swag.sh DATA OUT [MODEL]
# DATA holds train.csv and val.csv (github.com/rowanz/swagaf). SIZE is base or large.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bert/settings.sh"
begin swag bert "$published_bert" "$@"

train finetune "$out/swag" --dataset swag --model "$model" "${finetuning[@]}" \
    --train "$data/train.csv" --valid "$data/val.csv" --lr 2e-5 --total-batch-size 16 --max-epoch 3
report "BERT-$size, SWAG dev accuracy" "$(tool best accuracy "$out/swag")" "$(for_size 81.6 86.6)"
