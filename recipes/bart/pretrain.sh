#!/usr/bin/env bash
# Pre-trains BART-large: text infilling and sentence permutation. Usage: pretrain.sh DATA OUT
# DATA is a folder of text. The paper used RoBERTa's 160 GB of news, books, stories and web text.
# It gives no learning rate; this one is from a command that fairseq's users have shared.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin corpus bart "" "$@"

prepare "$out/data" --train "$data" --encoding auto --tokenizer-type byte-bpe --vocab-size 50265
train pretrain "$out/bart-large" "$out/data" --arch bart-large --noise infill,permute \
    --mask-prob 0.3 --poisson-lambda 3 --dropout-until 0.9 --tokens-per-sample 512 \
    --total-batch-size 8000 --max-update 500000 --lr 4e-4 --warmup-updates 10000 \
    --clip-norm 0.1 --decay-all --save-interval-updates 1000
echo "The model is $out/bart-large. The paper scores it only by fine-tuning: pass it to glue.sh."
