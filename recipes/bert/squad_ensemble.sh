#!/usr/bin/env bash
# BERT on SQuAD 1.1, alone and as an ensemble of seven SEEDS, with and without TriviaQA (Table 2).
# DATA is as for squad.sh, with triviaqa.json: TriviaQA (nlp.cs.washington.edu/triviaqa) as its own
# convert_to_squad_format.py writes it. SIZE is large, or base.
# shellcheck source=settings.sh
source "$(dirname "$0")/settings.sh"
begin squad bert "$published_bert" "$@"

# ensemble TITLE PREFIX START ALONE TOGETHER
ensemble() {
    local seed seeds=${SEEDS:-1 2 3 4 5 6 7} members=()
    tune "${2}seeds" squad --model "$3" "${for_squad[@]}" "$(over seed "$seeds")"
    for seed in $seeds; do members+=(--model "$out/${2}seeds/seed=$seed"); done
    report "$1" "SQuAD 1.1 dev EM/F1" "$(best exact_match/f1 "${members[1]#"$out"/}")" "$4"
    report "$1, ensemble" "SQuAD 1.1 dev EM/F1" \
        "$(evaluate exact_match/f1 "${2}ensemble.jsonl" squad valid "${members[@]}")" "$5"
}

ensemble "BERT-$size" plain- "$model" "$(for_size 80.8/88.5 84.1/90.9)" "$(for_size none 85.8/91.8)"
# The hub has TriviaQA among other sets, from which its name picks it.
if is_local triviaqa; then trivia=squad; else trivia=triviaqa; fi
train finetune "$out/triviaqa" --dataset $trivia --train "$(path triviaqa train)" --model "$model" \
    "${for_squad[@]}" --max-epoch 2
ensemble "BERT-$size after TriviaQA" "" "$out/triviaqa" "$(for_size none 84.2/91.1)" \
    "$(for_size none 86.2/92.2)"
differs "The members of the paper's ensembles also differ in their pre-training."
is_local triviaqa || differs "TriviaQA is in MRQA's form, with contexts of up to 800 tokens, not 400."
