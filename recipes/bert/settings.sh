# shellcheck shell=bash disable=SC2034
# shellcheck source=../common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

size=${SIZE:-large}
published_bert=google-bert/bert-$size-uncased
# As in the released code.
optimiser=(--lr-scheduler bert --no-bias-correction --adam-betas "0.9,0.999" --adam-eps 1e-6)
finetuning=("${optimiser[@]}" --warmup-ratio 0.1)
pretraining=("${optimiser[@]}" --total-batch-size 256 --max-update 1000000 --lr 1e-4
    --warmup-updates 10000 --save-interval-updates 10000)
for_glue_at_any_rate=("${finetuning[@]}" --total-batch-size 32 --max-epoch 3 --max-positions 128)
for_glue=("${for_glue_at_any_rate[@]}" --lr 3e-5)
for_squad=("${finetuning[@]}" --lr 5e-5 --total-batch-size 32 --max-epoch 3)
# The paper gives no settings for NER. An example is a window of a document.
for_ner=(--context document --total-batch-size 4)
for_tuned_ner=("${for_ner[@]}" "${finetuning[@]}" --lr 3e-5 --max-epoch 4)

# for_size BASE LARGE
for_size() { if [[ $size == base ]]; then echo "$1"; else echo "$2"; fi; }

# The weights are the paper's billions of words.
use_books_and_wikipedia() { use_corpus "$published_bert" wordpiece 30522 pg19:0.8 wikipedia:2.5; }

# ablate ROW START TASK PUBLISHED [OPTIONS...]: tunes $out/START on a GLUE task, and reports it.
ablate() {
    wanted "$3" "${TASKS:-}" || return 0
    tune "$1-$3" "glue/$3" --model "$out/$2" "${for_glue[@]}" "${@:5}"
    report "$1" "$3 dev accuracy" "$(best accuracy "$1-$3")" "$4"
}
