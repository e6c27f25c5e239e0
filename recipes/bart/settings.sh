# shellcheck shell=bash disable=SC2034,SC2154
# The settings of the authors' CNN/DM recipe, which also serve where they published none.
published_bart=facebook/bart-large
text_to_text=(--lr 3e-5 --warmup-updates 500 --clip-norm 0.1 --decay-all --beam 5)

# pairs_in FOLDER: sets $pairs to the options that name its train and val files.
pairs_in() { pairs=(--trainpref "$1/train" --validpref "$1/val" -s source -t target); }

rouge() { scored rouge1/rouge2/rougeLsum --metric rouge --sys "$1" --ref "$2"; }

# search_decoding RUN "MIN MAX PENALTY"...: sets $decoding to the one with the best ROUGE-2 on val.
search_decoding() {
    local best=-1 each low high penalty options figure
    for each in "${@:2}"; do
        read -r low high penalty <<< "$each"
        options=(--beam 5 --no-repeat-ngram 3 --min-len "$low" --max-len "$high" --lenpen "$penalty")
        generate "$1-val-$low-$high-$penalty" --model "$1" --input "$data/val.source" "${options[@]}"
        figure=$(scored rouge2 --metric rouge --sys "$1-val-$low-$high-$penalty" \
            --ref "$data/val.target")
        echo "val ROUGE-2 $figure with ${options[*]}"
        if awk "BEGIN { exit !($figure > $best) }"; then best=$figure decoding=("${options[@]}"); fi
    done
}
