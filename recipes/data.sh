# shellcheck shell=bash disable=SC2034,SC2154
# Where each data set is: in DATA, laid out as its authors distribute it, or else on the hub.

# folder_of DATASET: prints nothing if the set is to be fetched.
folder_of() {
    local name
    case $1 in
        glue/*) name=glue ;;
        snli | scitail) name=nli ;;
        squad* | triviaqa) name=squad ;;
        race* | xnli/*) name=${1%/*} ;;
        wmt16-ro-en) name=ro_en ;;
        *) name=${1//-/_} ;;
    esac
    if [[ $data == hub && ! -d hub ]]; then
        return
    elif [[ ! -e $data ]]; then
        problem "$data does not exist"
    elif [[ $layout != . ]]; then
        echo "$data"
    elif [[ -e $data/$name ]]; then
        echo "$data/$name"
    fi
}

is_local() { [[ -n $(folder_of "$1") ]]; }

# local_path DATASET train|valid|test [target]
local_path() {
    local folder split=${2/valid/dev} language
    folder=$(folder_of "$1")
    case $1/$2 in
        glue/MNLI/train) echo "$folder/MNLI/train.tsv" ;;
        glue/MNLI/*) echo "$folder/MNLI/${split}_matched.tsv" ;;
        glue/MNLI-mm/*) echo "$folder/MNLI/${split}_mismatched.tsv" ;;
        glue/AX/*) echo "$folder/diagnostic/diagnostic.tsv" ;;
        glue/* | xnli/*) echo "$folder/${1#*/}/$split.tsv" ;;
        snli/*) echo "$folder/snli_1.0/snli_1.0_$split.jsonl" ;;
        scitail/*) echo "$folder/SciTailV1.1/tsv_format/scitail_1.0_$split.tsv" ;;
        race/*) echo "$folder/$split${1#race}" ;;
        dpr/*) echo "$folder/$2.jsonl" ;;
        story-cloze/*) printf '%s\n' "$folder"/*"_${2/valid/val}.csv" | sed -n 1p ;;
        swag/*) echo "$folder/${2/valid/val}.csv" ;;
        squad/*) echo "$folder/$split-v1.1.json" ;;
        squad-2/*) echo "$folder/$split-v2.0.json" ;;
        triviaqa/*) echo "$folder/triviaqa.json" ;;
        conll2003/*) split=${2/test/testb} && echo "$folder/eng.${split/valid/testa}" ;;
        convai2/*) echo "$folder/${2}_self_original_no_cands.txt" ;;
        wmt16-ro-en/*) language=${3:+en} && echo "$folder/$2.${language:-ro}" ;;
        *) echo "$folder/${2/valid/val}.${3:-source}" ;;
    esac
}

# has DATASET SPLIT
has() { ! is_local "$1" || [[ -e $(local_path "$@") ]]; }

# path DATASET SPLIT [target]: a file, or an address on the hub.
path() {
    local found
    if is_local "$1"; then
        found=$(local_path "$@")
        [[ -e $found || -e $found.gz ]] || problem "$found does not exist; see $0 --help"
        [[ -e $found || ! -e $found.gz ]] || found+=.gz
    elif ! found=$(tool address "$1" "$2"); then
        problem "$found. Put them into a folder, and pass that as DATA; see $0 --help"
    fi
    echo "$found"
}

# training_files DATASET: sets $files to the options that name its training and validation sets.
training_files() {
    files=(--train "$(path "$1" train)" --valid "$(path "$1" valid)")
    if [[ ${files[1]} == *.source || ${files[1]} == *.source.gz ]]; then
        files=(--trainpref "${files[1]%.source*}" --validpref "${files[3]%.source*}"
            -s source -t target)
    fi
}

# use_corpus TOKENIZER TYPE SIZE SET:WEIGHT...: sets $corpus to what `lmkit pretrain` takes, and
# $tokenizer to a folder that has its tokenizer. That is the published TOKENIZER, unless
# PREPROCESS_OPTIONS asks for a new one. A few documents are held out for validation, or with
# HOLD_OUT=1 the last of a user's files.
use_corpus() {
    local each folder more vocabulary=(--tokenizer "$1") reading=${PREPROCESS_OPTIONS:-}
    read -ra more <<< "$reading"
    if [[ $reading =~ -(vocab-size|tokenizer-type|romanian-letters) ]]; then
        vocabulary=(--tokenizer-type "$2" --vocab-size "$3") reading=""
        differs "The vocabulary is not the paper's. It is trained on this corpus, and keeps capitals."
    fi
    vocabulary+=(${more[@]+"${more[@]}"})
    local held held_out=(--valid-fraction 0.0005)
    [[ ${PREPROCESS_OPTIONS:-} != *--valid* ]] || held_out=()
    shift 3
    if folder=$(folder_of corpus) && [[ -n $folder ]]; then
        corpus=$out/${CORPUS_NAME:-data}
        tokenizer=$corpus
        corpus_files "$folder"
        [[ -n ${HOLD_OUT:-} ]] || files+=(${held_out[@]+"${held_out[@]}"})
        prepare "$corpus" "${files[@]}" --encoding auto "${vocabulary[@]}"
        return
    fi
    corpus="" tokenizer=$out/${1%:*}-data
    for each in "$@"; do
        folder=$out/${each%:*}-data
        held=(${held_out[@]+"${held_out[@]}"})
        [[ $each != pg19:* ]] || held=() # It has validation books of its own.
        prepare "$folder" --dataset "${each%:*}" ${held[@]+"${held[@]}"} "${vocabulary[@]}"
        corpus+=${corpus:+,}$folder:${each#*:} vocabulary=(--tokenizer "$tokenizer")
        [[ -z $reading ]] || vocabulary+=("${more[@]}")
    done
    (($# > 1)) || corpus=$folder
    differs "The corpus is the nearest public one: $(sed 's/:[^ ]*//g; s/ /, /g' <<< "$*")."
}

corpus_files() {
    local each entries=("$1"/*)
    files=(--train "$1")
    [[ -n ${HOLD_OUT:-} ]] || return 0
    ((${#entries[@]} > 1)) || problem "$1 needs two files or more, as its last is held out"
    files=(--valid "${entries[${#entries[@]} - 1]}")
    for each in "${entries[@]:0:${#entries[@]}-1}"; do files+=(--train "$each"); done
}

# use_web_text TOKENIZER [TYPE SIZE]: for RoBERTa's corpus. The weights are about each set's gigabytes.
use_web_text() {
    use_corpus "$1" "${2:-byte-bpe}" "${3:-50265}" pg19:11 wikipedia:20 openwebtext:38 cc-news:2
}
