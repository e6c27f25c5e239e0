# shellcheck shell=bash
# What all recipes share. README.md describes their arguments and settings.
set -euo pipefail
shopt -s inherit_errexit 2> /dev/null || true
recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if ! command -v lmkit > /dev/null; then
    # shellcheck source=environment.sh
    source "$recipes/environment.sh"
    use_lmkit plots
fi
python=$(dirname "$(command -v lmkit)")/python
[[ -x $python ]] || python=python3

tool() { "$python" "$recipes/tools.py" "$@"; }

# begin SAMPLE FAMILY USUAL_MODEL [DATA OUT [MODEL]]: sets $data, $out and $model.
begin() {
    if [[ -n ${SMOKE:-} ]]; then
        begin_smoke "$1" "$2"
    elif (($# < 5)); then
        sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" | grep -v ^shellcheck >&2
        exit 2
    else
        data=$4 out=$5 model=${6:-$3}
    fi
    mkdir -p "$out"
    gpus=${GPUS:-$("$python" -c 'import torch; print(torch.cuda.device_count())')}
}

begin_smoke() {
    local root=${SMOKE_DIR:-$(mktemp -d)}
    # shellcheck disable=SC2064
    [[ -n ${SMOKE_DIR:-} ]] || trap "rm -rf '$root'" EXIT
    data=$root/samples/$1 model=$root/$2 out=$root/$2-$(basename "$0" .sh) GPUS=${GPUS:-1}
    : "${SIZE_OPTIONS=--layers 1 --width 16 --heads 1}"
    : "${PRETRAIN_OPTIONS=--max-update 2 --total-batch-size 4}"
    : "${FINETUNE_OPTIONS=--max-update 2 --total-batch-size 4}"
    : "${GENERATE_OPTIONS=--min-len 0 --max-len 6}"
    [[ -d $root/samples ]] || "$python" "$recipes/samples.py" "$root/samples"
    if [[ ! -d $model ]]; then
        prepare "$root/corpus" --train "$root/samples/corpus"
        gpus=1 train pretrain "$model" "$root/corpus" --arch "$2-tiny"
    fi
}

# prepare FOLDER OPTIONS...
prepare() {
    # shellcheck disable=SC2086
    [[ -d $1 ]] || lmkit preprocess --destdir "$@" ${PREPROCESS_OPTIONS:-}
}

# train pretrain|finetune SAVE_DIR OPTIONS...: a finished run returns at once.
train() {
    local launch=(lmkit) more=${FINETUNE_OPTIONS:-}
    ((gpus < 2)) || launch=("$python" -m torch.distributed.run --standalone \
        --nproc-per-node "$gpus" -m -- lmkit_cli)
    [[ $1 == finetune ]] || more=${PRETRAIN_OPTIONS:-}
    [[ " $* " != *" --arch "* ]] || more+=" ${SIZE_OPTIONS:-}"
    # shellcheck disable=SC2086
    "${launch[@]}" "$1" --save-dir "${@:2}" $more
}

# is_done FILE OPTIONS...: an output is stale once one of its models has been trained further.
is_done() {
    local word
    for word in "${@:2}"; do
        [[ ! -e $1.done || ! $word/metrics.jsonl -nt $1.done ]] || rm -f "$1" "$1.done"
    done
    [[ -e $1.done ]]
}

# predict FILE OPTIONS...
predict() {
    is_done "$@" || lmkit predict --overwrite --output "$@"
    touch "$1.done"
}

# generate FILE OPTIONS...: an interrupted run continues by itself.
generate() {
    # shellcheck disable=SC2086
    is_done "$@" || lmkit generate --output "$@" ${GENERATE_OPTIONS:-}
    touch "$1.done"
}

# report TITLE OURS PUBLISHED: prints a line, and keeps it in results.txt.
report() {
    [[ -n $2 ]] || exit 1
    local line="$1: $2 (published: $3)"
    grep -qsxF -- "$line" "$out/results.txt" || echo "$line" >> "$out/results.txt"
    echo "$line"
}

# scored KEYS OPTIONS...: some of `lmkit score`'s figures, such as exact_match/f1.
scored() { lmkit score --json "${@:2}" | tool pick "$1"; }

# prepare_glue TASK: makes $out/TASK-data from GLUE's folder for that task.
prepare_glue() {
    local folder=${glue:-$data}/$1 dev=dev.tsv
    [[ $1 != MNLI ]] || dev=dev_matched.tsv
    prepare "$out/$1-data" --dataset "glue/$1" --tokenizer "$model" \
        --train "$folder/train.tsv" --valid "$folder/$dev"
}

# mismatched RUN: accuracy on MNLI's second dev set.
mismatched() {
    predict "$1.jsonl" --model "$1" --input "$data/MNLI/dev_mismatched.tsv"
    scored accuracy --dataset glue/mnli --sys "$1.jsonl" --ref "$data/MNLI/dev_mismatched.tsv"
}

# squad NAME VERSION START OPTIONS...: fine-tunes START into $out/NAME.
squad() {
    train finetune "$out/$1" --dataset squad --model "$3" "${@:4}" \
        --train "${squad:-$data}/train-v$2.json" --valid "${squad:-$data}/dev-v$2.json"
}

# wanted NAME LIST: whether the user's list, if there is one, has the name.
wanted() { [[ -z $2 || " $2 " == *" $1 "* ]]; }
