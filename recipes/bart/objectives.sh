#!/usr/bin/env bash
# Table 1: eleven objectives at equal budget, and each family with no pre-training, on six tasks.
# DATA holds corpus/, squad/, glue/, eli5/, xsum/, convai2/ and cnn_dm/, as the other recipes take
# them. OBJECTIVES and TASKS choose rows and columns. BART has LAYERS (6) layers a stack, and a single
# stack has twice as many. Each objective is pre-trained at each of the RATES and NORMS (post, pre),
# and goes on with the one that has the lowest loss.
# shellcheck source=settings.sh
source "$(dirname "$0")/settings.sh"
begin . bart "" "$@"

layers=${LAYERS:-6}
CORPUS_NAME=corpus use_corpus "$published_bart" byte-bpe 50265 pg19:0.8 wikipedia:2.5
model=$tokenizer

# best_start NAME OPTIONS...: sets $start, and $chosen to a name for the winning setting.
best_start() {
    local run norms=${NORMS:-post pre}
    norms=${norms/post/none}
    pretrain "$1-sweep" "${@:2}" "$(over lr "${RATES:-1e-4 3e-4}")" \
        "$(over pre-norm "${norms/pre/true}")" \
        --tokens-per-sample 512 --total-batch-size 256 --max-update 1000000 --lr-scheduler linear
    run=$(best_run "$1-sweep")
    chosen=${run/\//-} start=(--model "$out/$run")
}

# measure NAME ARCH TASK PUBLISHED: tunes $start.
measure() {
    local metric=f1 dataset=${3//_/-} settings=(--total-batch-size 32 --max-epoch 3)
    if [[ $3 == MNLI ]]; then
        metric=accuracy dataset=glue/MNLI
    elif [[ $3 != squad ]]; then
        # Both sides must fit in one stack, so that all models read and write the same tokens.
        metric=perplexity settings=(--total-batch-size 64 --max-epoch 5
            --best-checkpoint-metric nll_loss --max-source-positions 700 --max-target-positions 320)
        # A perplexity that counted BART's <s> would be lower for nothing.
        [[ $2 != bart ]] || settings+=(--no-add-bos)
    fi
    tune "$chosen-$3" "$dataset" "${start[@]}" "${settings[@]}" --lr 3e-5 --warmup-ratio 0.06
    report "$1" "$3 $metric" "$(best $metric "$chosen-$3")" "$4"
}

while read -ru 3 name arch squad mnli eli5 xsum convai2 cnn_dm objective; do
    wanted "$name" "${OBJECTIVES:-}" || continue
    chosen=$name start=(--arch "$arch" --positions 1024 --layers $((2 * layers)))
    [[ $arch != bart ]] || start+=(--layers "$layers")
    # shellcheck disable=SC2086
    [[ -z $objective ]] || best_start "$name" "${start[@]}" $objective
    for each in "squad=$squad" "MNLI=$mnli" "eli5=$eli5" "xsum=$xsum" "convai2=$convai2" \
        "cnn_dm=$cnn_dm"; do
        wanted "${each%=*}" "${TASKS:-}" || continue
        if [[ $each == eli5=* ]] && ! is_local eli5; then
            differs "ELI5 is left out, as it has been withdrawn. Put a copy into DATA/eli5 to have it."
        else
            measure "$name" "$arch" "${each%=*}" "${each#*=}"
        fi
    done
done 3<< TABLE
masked-lm      roberta 90.0 83.5 24.77  7.87 12.59  7.06 --task masked-lm
masked-seq2seq bart    87.0 82.1 23.40  6.80 11.43  6.19 --task masked-seq2seq
language-model gpt     76.7 80.1 21.40  7.00 11.51  6.56 --task causal-lm
permuted-lm    roberta 89.1 83.7 24.03  7.69 12.23  6.96 --task permuted-lm
multitask-lm   roberta 89.2 82.4 23.73  7.50 12.39  6.74 --task multitask-masked-lm
masking        bart    90.4 84.1 25.05  7.08 11.73  6.10 --noise mask
deletion       bart    90.4 84.1 24.61  6.90 11.46  5.87 --noise delete
infilling      bart    90.8 84.0 24.26  6.61 11.05  5.83 --noise infill
rotation       bart    77.2 75.3 53.69 17.14 19.87 10.59 --noise rotate
permutation    bart    85.4 81.5 41.87 10.93 16.67  7.89 --noise permute
infill-permute bart    90.8 83.8 24.17  6.62 11.12  5.41 --noise infill,permute
none           bart    none none none  none  none  none
none-encoder   roberta none none none  none  none  none
none-gpt       gpt     none none none  none  none  none
TABLE
differs "The paper tuned each objective's rate and norm, and does not say among which values."
plot bars table.png
is_planning || cut -s -f 1-3 "$results" > "$out/table.tsv"
