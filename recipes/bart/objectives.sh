#!/usr/bin/env bash
# The paper's Table 1: eleven objectives at equal budget, and no pre-training, on six tasks.
# Usage: objectives.sh DATA OUT
# DATA holds corpus/ (a folder of text; the paper used books and Wikipedia), and squad/, glue/,
# eli5/, xsum/, convai2/ and cnn_dm/ as the other recipes take them. OBJECTIVES and TASKS choose rows
# and columns. BART has LAYERS (6) layers a stack, and a single stack has twice as many.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin . bart "" "$@"
layers=${LAYERS:-6} glue=$data/glue model=$out/corpus
prepare "$out/corpus" --train "$data/corpus" --encoding auto --tokenizer-type byte-bpe

# prepare_task TASK: sets $metric and $tuning too.
prepare_task() {
    local files
    # Both sides must fit in one stack, so that all models read and write the same tokens.
    metric=perplexity tuning=(--total-batch-size 64 --max-epoch 5 --best-checkpoint-metric nll_loss
        --max-source-positions 700 --max-target-positions 320)
    case $1 in
        MNLI)
            metric=accuracy tuning=(--total-batch-size 32 --max-epoch 3)
            prepare_glue MNLI
            return
            ;;
        squad)
            metric=f1 tuning=(--total-batch-size 32 --max-epoch 3)
            files=(--train "$data/squad/train-v1.1.json" --valid "$data/squad/dev-v1.1.json")
            ;;
        convai2)
            files=(--train "$data/$1/train_self_original_no_cands.txt"
                --valid "$data/$1/valid_self_original_no_cands.txt")
            ;;
        *) pairs_in "$data/$1" && files=("${pairs[@]}") ;;
    esac
    prepare "$out/$1-data" --dataset "$1" --tokenizer "$model" "${files[@]}"
}

: > "$out/table.tsv"
while read -ru 3 name arch squad mnli eli5 xsum convai2 cnn_dm objective; do
    wanted "$name" "${OBJECTIVES:-}" || continue
    start=(--arch "$arch" --positions 1024 --layers $((2 * layers)))
    [[ $arch != bart ]] || start+=(--layers "$layers")
    if [[ -n $objective ]]; then
        # shellcheck disable=SC2086
        train pretrain "$out/$name" "$out/corpus" "${start[@]}" $objective --tokens-per-sample 512 \
            --total-batch-size 256 --max-update 1000000 --lr 1e-4 --lr-scheduler linear
        start=(--model "$out/$name")
    fi
    for each in "squad=$squad" "MNLI=$mnli" "eli5=$eli5" "xsum=$xsum" "convai2=$convai2" \
        "cnn_dm=$cnn_dm"; do
        task=${each%=*}
        wanted "$task" "${TASKS:-}" || continue
        prepare_task "$task"
        # A perplexity that counted BART's <s> would be lower for nothing.
        [[ $arch$metric != bartperplexity ]] || tuning+=(--no-add-bos)
        train finetune "$out/$name-$task" "$out/$task-data" "${start[@]}" "${tuning[@]}" \
            --lr 3e-5 --warmup-ratio 0.06
        figure=$(tool best "$metric" "$out/$name-$task")
        printf '%s\t%s\t%s\n' "$name" "$task $metric" "$figure" >> "$out/table.tsv"
        report "$name, $task $metric" "$figure" "${each#*=}"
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
TABLE
tool chart "$out/table.tsv" "$out/table.png"
