# shellcheck shell=bash disable=SC2034
# What every recipe starts with. README.md describes their arguments and settings.
set -euo pipefail
shopt -s inherit_errexit 2> /dev/null || true
recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if ! command -v lmkit > /dev/null; then
    # shellcheck source=environment.sh
    source "$recipes/environment.sh"
    use_lmkit parquet,plots
fi
python=$(dirname "$(command -v lmkit)")/python
[[ -x $python ]] || python=python3
files=() corpus="" tokenizer=""
# shellcheck source=data.sh
source "$recipes/data.sh"
# shellcheck source=steps.sh
source "$recipes/steps.sh"
# shellcheck source=stopping.sh
source "$recipes/stopping.sh"

# begin LAYOUT FAMILY USUAL_MODEL [OPTION] [DATA [OUT [MODEL]]]: sets $data, $out and $model.
# LAYOUT is the set that DATA holds, or . where it holds a folder for each of several sets.
begin() {
    local word given=(-) dry_run=${DRY_RUN:-} measures=""
    layout=$1 recipe=$(basename "$(cd "$(dirname "$0")" && pwd)")-$(basename "$0" .sh)
    for word in "${@:4}"; do
        case $word in
            -h | --help) usage && exit ;;
            --dry-run) dry_run=1 ;;
            --plan) measures=1 ;;
            -*) echo "error: unknown option $word; see --help" >&2 && exit 2 ;;
            *) given+=("$word") ;;
        esac
    done
    ((${#given[@]} < 5)) || { usage >&2 && exit 2; }
    if [[ -n ${given[3]:-} && -z $3 ]]; then
        echo "error: this recipe starts from random weights, and so takes no MODEL" >&2 && exit 2
    fi
    data=${given[1]:-hub} out=${given[2]:-runs/$recipe} model=${given[3]:-$3}
    [[ -z ${SMOKE:-} ]] || choose_smoke "$2" "${given[@]}"
    export GPUS=${GPUS:-$("$python" -c 'import torch; print(torch.cuda.device_count())')}
    # A sweep would take every card that it sees.
    local cards=${CUDA_VISIBLE_DEVICES-0}
    ((GPUS != 1)) || export CUDA_VISIBLE_DEVICES=${cards%%,*}
    results=$out/$recipe.tsv

    # The recipe first runs itself with every step only written down, so that the user learns of
    # downloads and of missing files before the work begins.
    if is_planning; then
        exec 9>&1 > /dev/null
        return
    fi
    local plan
    trap finish EXIT
    plan=$(RECIPE_PLANNING=1 "$BASH" "$0" "${@:4}")
    tool plan "$out" ${dry_run:+--commands} <<< "$plan"
    [[ -z $dry_run ]] || exit 0
    mkdir -p "$out"
    [[ -z ${SMOKE:-} || -d $model ]] || make_smoke_model "$2"
    if [[ -n $measures ]]; then
        tool estimate "$out" <<< "$plan"
        exit
    fi
    has_begun=1
}

usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" | grep -v ^shellcheck
    echo "
Usage: $0 [--dry-run | --plan] [DATA [OUT [MODEL]]]
With no DATA, or the word hub, the data is fetched. OUT is runs/$recipe unless you name it.
--dry-run prints the downloads and the commands, and runs nothing.
--plan prepares the data, and measures the time, memory and disk that each training will take."
}

finish() {
    local status=$?
    ! stop_steps || status=143
    if ((!status)) && [[ -n ${has_begun:-} && -e $results ]]; then
        tool table "$results" || status=$?
    fi
    [[ -z ${temporary:-} ]] || rm -rf "$temporary"
    exit "$status"
}

# choose_smoke FAMILY - [DATA [OUT]]: a tiny model, made-up data, and few of everything.
choose_smoke() {
    [[ -n ${SMOKE_DIR:-} ]] || temporary=$(mktemp -d)
    export SMOKE_DIR=${SMOKE_DIR:-$temporary}
    # A user's DATA and OUT are left alone, so that nothing tiny gets among real results.
    [[ $SMOKE == with-arguments ]] || set -- "$1"
    data=${3:-$SMOKE_DIR/samples/$layout} out=${4:-$SMOKE_DIR/$recipe} model=$SMOKE_DIR/$1
    : "${GPUS=1}" "${SEEDS=1 2}" "${RATES=2e-5}" "${CHECKPOINTS=1 2}" "${BLOCKS=0 1}"
    : "${FROM_SCRATCH=1}"
    : "${PREPROCESS_OPTIONS=--vocab-size 320}"
    : "${SIZE_OPTIONS=--layers 1 --width 16 --heads 1}"
    : "${PRETRAIN_OPTIONS=--max-update 2 --total-batch-size 4}"
    : "${FINETUNE_OPTIONS=--max-update 2 --total-batch-size 4}"
    : "${GENERATE_OPTIONS=--min-len 0 --max-len 6}"
    [[ -d $SMOKE_DIR/samples ]] || "$python" "$recipes/samples.py" "$SMOKE_DIR/samples"
}

make_smoke_model() {
    prepare "$SMOKE_DIR/corpus" --train "$SMOKE_DIR/samples/corpus"
    GPUS=1 train pretrain "$model" "$SMOKE_DIR/corpus" --arch "$1-tiny" \
        --save-interval-updates 1 --keep-checkpoints 2
}

# published NAME: a model on the hub, for which a smoke run takes its own.
published() { if [[ -n ${SMOKE:-} ]]; then echo "$model"; else echo "$1"; fi; }

# from_scratch: whether the user wants to pre-train. Those runs get a folder of their own.
from_scratch() {
    [[ -n ${FROM_SCRATCH:-} ]] || return 1
    out=$out/from-scratch
    results=$out/$recipe.tsv
    step mkdir -p "$out"
}

# wanted NAME LIST: whether the user's list, if there is one, has the name.
wanted() { [[ -z $2 || " $2 " == *" $1 "* ]]; }
