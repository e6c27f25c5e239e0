#!/usr/bin/env bash
# Romanian to English: a Transformer from scratch, and BART in two stages.
# Usage: wmt16_ro_en.sh DATA OUT [MODEL]
# DATA holds train, newsdev2016 and newstest2016, each as .ro and .en (statmt.org/wmt16). If it has
# monolingual.en, all is run again with that text back-translated, as for the published figures.
# The paper gives neither rates nor durations. BASELINE_OPTIONS, STAGE1_OPTIONS and STAGE2_OPTIONS
# overrule the ones here, and VALID and TESTS name other files in DATA.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin ro_en bart "$published_bart" "$@"

parallel=(--task translation --trainpref "$data/train" --validpref "$data/${VALID:-newsdev2016}")
read -ra baseline <<< "--arch transformer-large --total-tokens 32768 --max-update 30000 \
    --patience 5 ${BASELINE_OPTIONS:-}"
read -ra stage1 <<< "--total-tokens 32768 --max-update 30000 --lr 2e-4 ${STAGE1_OPTIONS:-}"
read -ra stage2 <<< "--total-tokens 32768 --max-update 3000 --lr 3e-5 ${STAGE2_OPTIONS:-}"

# compare NAME PUBLISHED OPTIONS...
compare() {
    local run=$out/$1 pairs=("${parallel[@]}" -s ro -t en "${@:3}") system test published
    read -ra published <<< "$2"
    train finetune "$run-baseline" "${pairs[@]}" "${baseline[@]}"
    train finetune "$run-stage1" "${pairs[@]}" --stage 1 --model "$model" "${stage1[@]}"
    train finetune "$run-stage2" "${pairs[@]}" --stage 2 --model "$run-stage1" "${stage2[@]}"
    for system in "$run"-{baseline,stage1,stage2}; do
        for test in ${TESTS:-newstest2016}; do
            generate "$system.$test" --model "$system" --input "$data/$test.ro" \
                --beam 5 --lenpen 1 --no-repeat-ngram 0
            report "${system##*/}, $test BLEU" \
                "$(scored bleu --sys "$system.$test" --ref "$data/$test.en")" "${published[0]}"
        done
        published=("${published[@]:1}")
    done
}

compare parallel "none none none"
if [[ -e $data/monolingual.en ]]; then
    train finetune "$out/reverse" "${parallel[@]}" -s en -t ro "${baseline[@]}"
    generate "$out/made.ro" --model "$out/reverse" --input "$data/monolingual.en" --beam 5
    cp "$data/monolingual.en" "$out/made.en"
    compare backtranslated "36.80 36.29 37.96" --backtranslated "$out/made" \
        --backtranslated-ratio "${RATIO:-1}"
fi
