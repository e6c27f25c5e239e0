#!/usr/bin/env bash
# GPT on RACE. Usage: race.sh DATA OUT [MODEL]
# DATA is the RACE folder (cs.cmu.edu/~glai1/data/race), with train/, dev/ and test/.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/gpt/settings.sh"
begin race gpt "$published_gpt" "$@"

train finetune "$out/race" --dataset race --model "$model" "${settings[@]}"     --train "$data/train" --valid "$data/dev"
for each in test=59.0 test/middle=62.9 test/high=57.4; do
    part=${each%=*}
    answers=$out/${part/\//-}.jsonl
    predict "$answers" --model "$out/race" --input "$data/$part"
    report "GPT, RACE $part accuracy"         "$(scored accuracy --dataset race --sys "$answers" --ref "$data/$part")" "${each#*=}"
done
