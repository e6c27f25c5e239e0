#!/usr/bin/env bash
# Romanian to English: a Transformer from scratch, and BART in two stages (Table 6).
# DATA holds train, newsdev2016 and newstest2016, each as .ro and .en (statmt.org/wmt16). The paper's
# figures need back-translations, with which all is run again: Sennrich's corpus.bt.ro-en.ro and .en,
# gzipped or not, or else monolingual.en for this recipe to translate. With no DATA they are fetched.
# BASELINE_OPTIONS, STAGE1_OPTIONS and STAGE2_OPTIONS overrule the settings here, and VALID and TESTS
# name other files in DATA.
# shellcheck source=settings.sh
source "$(dirname "$0")/settings.sh"
begin ro_en bart "$published_bart" "$@"

sennrich=${BACKTRANSLATIONS:-https://data.statmt.org/rsennrich/wmt16_backtranslations/ro-en}
read -ra baseline <<< "--arch transformer-large --total-tokens 32768 --max-update 30000 \
    --patience 5 ${BASELINE_OPTIONS:-}"
read -ra stage1 <<< "--total-tokens 32768 --max-update 10000 ${STAGE1_OPTIONS:-}"
read -ra stage2 <<< "--total-tokens 32768 --max-update 3000 --lr 3e-5 ${STAGE2_OPTIONS:-}"
if is_local wmt16-ro-en; then
    made=$data/corpus.bt.ro-en
    parallel=(--task translation --long-texts cut --trainpref "$data/train" --validpref "$data/${VALID:-newsdev2016}")
else
    made=$out/corpus.bt.ro-en
    training_files wmt16-ro-en
    parallel=(--task translation --long-texts cut "${files[@]}")
    for side in ro en; do
        [[ ! -e $made.$side.gz ]] || continue
        step curl --fail --location --output "$made.part" "$sennrich/${made##*/}.$side.gz" ||
            problem "get ${made##*/}.$side.gz from $sennrich by other means, and put it into $out"
        step mv "$made.part" "$made.$side.gz"
    done
fi

# compare NAME PUBLISHED OPTIONS...
compare() {
    local run=$out/$1 pairs=("${parallel[@]}" -s ro -t en "${@:3}") system test split published
    read -ra published <<< "$2"
    train finetune "$run-baseline" "${pairs[@]}" "${baseline[@]}"
    train finetune "$run-stage1" "${pairs[@]}" --stage 1 --model "$model" "${stage1[@]}"
    train finetune "$run-stage2" "${pairs[@]}" --stage 2 --model "$run-stage1" "${stage2[@]}"
    for system in "$run"-{baseline,stage1,stage2}; do
        for test in ${TESTS:-newstest2016}; do
            split=$test
            is_local wmt16-ro-en || { split=${test/newstest2016/test} && split=${split/newsdev2016/valid}; }
            generate "$system.$test" --model "$system" --dataset wmt16-ro-en \
                --input "$(path wmt16-ro-en "$split")" --beam 5 --lenpen 1 --no-repeat-ngram 0
            report "${system##*/}" "$test BLEU" "$(scored bleu --dataset wmt16-ro-en \
                --sys "$system.$test" --ref "$(path wmt16-ro-en "$split" target)")" "${published[0]}"
        done
        published=("${published[@]:1}")
    done
}

compare parallel "none none none"
differs "The published figures are with back-translations. The baseline is a smaller model, and" \
    "stops once it no longer improves."
differs "The paper's new encoder starts at random. This one starts as a word-for-word translation," \
    "unless STAGE1_OPTIONS has --paper-init."
differs "The paper gives neither rates nor durations, nor its kind of BLEU. This is sacrebleu's."
if is_local wmt16-ro-en && [[ ! -e $made.ro && ! -e $made.ro.gz ]]; then
    if [[ ! -e $data/monolingual.en ]]; then
        echo "There are no back-translations, so no row is the paper's. To add them, put" \
            "corpus.bt.ro-en.ro.gz and .en.gz from $sennrich into $data."
        exit
    fi
    made=$out/made
    train finetune "$out/reverse" "${parallel[@]}" -s en -t ro "${baseline[@]}"
    generate "$made.ro" --model "$out/reverse" --input "$data/monolingual.en" --beam 5
    step cp "$data/monolingual.en" "$made.en"
fi
[[ $made == "$out/made" ]] || differs "Diacritics are left as each file has them. Sennrich's own" \
    "systems removed them from all the Romanian."
compare backtranslated "36.80 36.29 37.96" --backtranslated "$made" --backtranslated-ratio "${RATIO:-1}"
