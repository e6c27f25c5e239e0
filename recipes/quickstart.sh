#!/usr/bin/env bash
# The whole pipeline on a laptop: a tiny BART reads Python's own documentation, and then learns to
# put back the vowels that a text has lost.
# Usage: recipes/quickstart.sh [FOLDER]    (default: quickstart; run it again to continue)
set -euo pipefail
recipes=$(cd "$(dirname "$0")" && pwd)
folder=${1:-quickstart}
if [[ -d $folder && -n $(ls -A "$folder") && ! -e $folder/.quickstart ]]; then
    echo "error: $folder holds files that this script did not write; name a new FOLDER" >&2
    exit 1
fi
# shellcheck source=environment.sh
source "$recipes/environment.sh"
use_lmkit ""
mkdir -p "$folder"
cd "$folder"
touch .quickstart
# shellcheck source=stopping.sh
source "$recipes/stopping.sh"
trap '! stop_steps || exit 143' EXIT

step() {
    printf '\n$ %s\n' "$*" >&2
    "$@"
}

[[ -e test.target ]] || python "$recipes/quickstart_text.py"
# 26 letters, 4 signs and 5 special tokens: the model reads a character at a time.
[[ -e data-bin ]] || step lmkit preprocess --train corpus.txt --layout documents --vocab-size 35
quickly=(--dropout 0 --max-tokens 700 --lr 3e-3 --log-interval 200 --save-interval 0)
step lmkit pretrain --arch bart-tiny --width 64 --heads 4 --tokens-per-sample 42 --noise mask \
    --no-mask-whole-words --mask-prob 0.15 --max-update 400 --paper-init "${quickly[@]}" \
    --save-dir pretrained
step lmkit finetune --model pretrained --trainpref train -s source -t target \
    --max-update 800 "${quickly[@]}" --save-dir vowels
step lmkit generate --model vowels --beam 5 --input test.source --output test.output --overwrite
step lmkit score --metric bleu --sys test.output --ref test.target | tee scores.txt

echo
paste -d '\n' <(sed 's/^/input:    /' test.source) <(sed 's/^/model:    /' test.output) \
    <(sed 's/^/original: /' test.target) /dev/null | sed -n 1,16p
bleu() { awk '$1 == "bleu" { print $2 }'; }
echo "BLEU on sentences that the model never saw: $(bleu < scores.txt)"
echo "BLEU for taking every vowel to be an e:     $(tr _ e < test.source |
    lmkit score --metric bleu --ref test.target | bleu)"
