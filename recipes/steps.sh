# shellcheck shell=bash disable=SC2154,SC2086
# The steps that recipes are made of. Each can be run again, and then does only what is left.

is_planning() { [[ -n ${RECIPE_PLANNING:-} ]]; }

# step COMMAND...: runs it, or writes it into the plan.
step() {
    if is_planning; then
        printf '%s\0' "$@" | tr '\0\n' '\t ' >&9 && echo >&9
    else
        "$@"
    fi
}

# problem MESSAGE: stops the recipe before its first step.
problem() { if is_planning; then step '!' "$1"; else echo "error: $1" >&2 && exit 1; fi; }

tool() { "$python" "$recipes/tools" "$@"; }

# make_file TOOL ARGUMENTS...: for a tool that writes a file.
make_file() { step "$python" "$recipes/tools" "$@"; }

# prepare FOLDER OPTIONS...
prepare() {
    local sources
    sources=$(sources_in "$@")
    if [[ ! -d $1 ]]; then
        step lmkit preprocess --destdir "$@"
        if is_planning; then step '>' "$1.sources" "$sources"; else echo "$sources" > "$1.sources"; fi
    elif [[ -e $1.sources && $(< "$1.sources") != "$sources" ]]; then
        problem "$1 was made from other data; choose another OUT"
    fi
}

# sources_in OPTIONS...: each input's address, or else its size, which stays when DATA is moved.
sources_in() {
    while (($# > 1)); do
        case "$1 $2" in
            *" hf://"*) echo "$2" ;;
            "--train "* | "--valid "*) bytes_in "$2" ;;
            "--trainpref "* | "--validpref "*) bytes_in "$2".{source,target}* ;;
        esac
        shift
    done
}

bytes_in() {
    { find -L "$@" -type f -exec wc -c {} + 2> /dev/null || true; } |
        awk '$2 != "total" { sum += $1 } END { printf "%.0f\n", sum }'
}

# train pretrain|finetune SAVE_DIR OPTIONS...
train() {
    local word words=() launch=(lmkit) more=${FINETUNE_OPTIONS:-}
    ((GPUS < 2)) || launch=("$python" -m torch.distributed.run --standalone
        --nproc-per-node "$GPUS" -m -- lmkit_cli)
    [[ $1 == finetune ]] || more=${PRETRAIN_OPTIONS:-}
    [[ " $* " != *" --arch "* ]] || more+=" ${SIZE_OPTIONS:-}"
    [[ $1 == finetune || " $* " != *" --arch "* ]] || more="--paper-init $more"
    for word in "${@:2}"; do
        # The user's options overrule a sweep, as they do any other setting.
        [[ $word =~ ^--sweep=([a-z-]+) && " $more " == *" --${BASH_REMATCH[1]}"[\ =]* ]] ||
            words+=("$word")
    done
    step "${launch[@]}" "$1" --save-dir "${words[@]}" $more
}

# over NAME "VALUES": the option that sweeps them.
over() { echo "--sweep=$1=$(xargs <<< "$2" | tr ' ' ,)"; }

# pretrain RUN OPTIONS...: on $corpus, into $out/RUN. Unless the options keep checkpoints of their
# own, the run validates and keeps a model at MILESTONES evenly spaced updates.
pretrain() {
    local every=0 count=${MILESTONES:-5}
    [[ $count =~ ^[0-9]+$ ]] || { problem "MILESTONES takes a number, not $count" && count=0; }
    if [[ " $* " != *" --keep-checkpoints "* && $* =~ --max-update\ ([0-9]+) ]] && ((count)); then
        every=$((BASH_REMATCH[1] / count))
    fi
    train pretrain "$out/$1" "$corpus" --keep-every "$every" "${@:2}"
}

# tune RUN DATASET OPTIONS...: into $out/RUN. All runs on a set share the tokenizer of $model.
tune() {
    local files name=${2#glue/}
    local folder=$out/${name//\//-}-data
    training_files "$2"
    prepare "$folder" --dataset "$2" --tokenizer "$model" "${files[@]}"
    train finetune "$out/$1" "$folder" "${@:3}"
}

# write_once FILE COMMAND...: the file is stale if another command wrote it, or if one of its
# models has been trained further.
write_once() {
    local word
    if is_planning; then
        step "${@:2}"
        return
    fi
    [[ ! -s $1.done || $(< "$1.done") == "${*:2}" ]] || rm -f "$1" "$1.done"
    for word in "${@:2}"; do
        [[ ! -e $1.done || ! $word/metrics.jsonl -nt $1.done ]] || rm -f "$1" "$1.done"
    done
    [[ -e $1.done ]] || { "${@:2}" && echo "${*:2}" > "$1.done"; }
}

# predict FILE OPTIONS...
predict() { write_once "$1" lmkit predict --output "$@"; }

# generate FILE OPTIONS...: the papers cut long sources. An interrupted run continues by itself.
generate() { write_once "$1" lmkit generate --output "$@" --long-texts cut ${GENERATE_OPTIONS:-}; }

# best KEYS RUN: figures, such as exact_match/f1, of the validation that is best by the last of them.
best() { if is_planning; then echo 0; else tool best "$1" "$out/$2"; fi; }

# best_run SWEEP: the name of its run that did best.
best_run() {
    local run=$out/$1
    is_planning || run=$(lmkit inspect --json "$run" | tool best-run)
    echo "${run#"$out"/}"
}

# mean_of SWEEP: its mean score over the seeds.
mean_of() { if is_planning; then echo 0; else lmkit inspect --json "$out/$1" | tool mean; fi; }

# scored KEYS OPTIONS...: some of `lmkit score`'s figures.
scored() {
    if is_planning; then
        step lmkit score "${@:2}" && echo 0
    else
        lmkit score --json "${@:2}" | tool pick "$1"
    fi
}

# evaluate KEYS FILE DATASET SPLIT OPTIONS...: predicts into $out/FILE, and scores that.
evaluate() {
    local file
    file=$(path "$3" "$4")
    predict "$out/$2" --dataset "$3" --input "$file" "${@:5}" >&2 &&
        scored "$1" --dataset "$3" --sys "$out/$2" --ref "$file"
}

# glue_score RUN TASK METRIC: for MNLI, on the matched and the mismatched dev set.
glue_score() {
    local figure
    figure=$(best "$3" "$1")
    [[ $2 != MNLI ]] || figure+=/$(evaluate accuracy "$1.jsonl" glue/MNLI-mm valid --model "$out/$1")
    echo "$figure"
}

# mean FIGURES...: those that are joined by / count one by one.
mean() { tr / ' ' <<< "$*" | awk '{ for (n = 1; n <= NF; n++) sum += $n; printf "%.2f", sum / NF }'; }

# keep FILE SUBJECT LINE: adds the line, unless it is the file's last on that subject.
keep() { is_planning || [[ $(grep -sF -- "$2" "$1" | tail -n 1) == "$3" ]] || echo "$3" >> "$1"; }

# report ROW COLUMN OURS PUBLISHED: a cell of the recipe's table.
report() {
    [[ -n $3 && $3 != */ ]] || exit 1
    local line="$1, $2: $3 (published: $4)"
    keep "$out/results.txt" "$1, $2: " "$line"
    is_planning || printf '%s\t%s\t%s\t%s\n' "$@" >> "$results"
    echo "$line"
}

# differs WORDS...: how the experiment departs from its paper. It is printed under the table.
differs() {
    keep "$out/results.txt" "note: $*" "note: $*"
    keep "$results" "$*" "$*"
}

# plot curves|bars FILE [AXIS]: draws the table into $out/FILE.
plot() {
    tool can-draw || problem "this recipe draws a plot, which needs: pip install matplotlib"
    make_file "$1" "$results" "$out/$2" "${@:3}"
}
