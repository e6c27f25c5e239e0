#!/usr/bin/env bash
# Pre-trains BERT: 128 tokens for 90% of the updates, then 512. Usage: pretrain.sh DATA OUT
# DATA is a folder of text. The paper used BooksCorpus and English Wikipedia (dumps.wikimedia.org).
# SIZE is base or large.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bert/settings.sh"
begin corpus bert "" "$@"

prepare "$out/data" --train "$data" --encoding auto --tokenizer-type wordpiece --vocab-size 30522
train pretrain "$out/bert-$size" "$out/data" --arch "bert-$size" "${pretraining[@]}"
echo "The model is $out/bert-$size. The paper scores it only by fine-tuning: pass it to glue.sh."
