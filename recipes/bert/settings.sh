# shellcheck shell=bash disable=SC2034
# The optimiser of BERT's released code, and the paper's pre-training. SIZE is base or large.
size=${SIZE:-large}
published_bert=google-bert/bert-$size-uncased
optimiser=(--lr-scheduler bert --no-bias-correction --adam-betas "0.9,0.999" --adam-eps 1e-6)
finetuning=("${optimiser[@]}" --warmup-ratio 0.1)
pretraining=("${optimiser[@]}" --total-batch-size 256 --max-update 1000000 --lr 1e-4
    --warmup-updates 10000 --save-interval-updates 10000)

# for_size BASE LARGE
for_size() { if [[ $size == base ]]; then echo "$1"; else echo "$2"; fi; }

# search_rate RUN METRIC OPTIONS...: fine-tunes at each of the paper's rates, into RUN-RATE.
search_rate() {
    for rate in 5e-5 4e-5 3e-5 2e-5; do
        train finetune "$1-$rate" "${@:3}" "${finetuning[@]}" --lr "$rate" --max-epoch 3 \
            --total-batch-size 32 --max-positions 128 --best-checkpoint-metric "$2"
    done
}
