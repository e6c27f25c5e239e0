#!/usr/bin/env bash
# The whole pipeline on a laptop: a tiny BART reads Python's own documentation, and then learns to
# put shuffled words back in order.
# Usage: recipes/quickstart.sh [FOLDER]    (default: quickstart; run it again to continue)
set -euo pipefail
recipes=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=environment.sh
source "$recipes/environment.sh"
use_lmkit ""
mkdir -p "${1:-quickstart}"
cd "${1:-quickstart}"

step() {
    printf '\n$ %s\n' "$*" >&2
    "$@"
}

[[ -e test.target ]] || python "$recipes/quickstart_text.py"
[[ -e data-bin ]] || step lmkit preprocess --train corpus.txt --vocab-size 2000
step lmkit pretrain --arch bart-tiny --layers 1 --tokens-per-sample 24 --dropout 0 \
    --max-tokens 600 --max-update 300 --lr 3e-3 --save-dir pretrained
step lmkit finetune --model pretrained --trainpref train -s source -t target --dropout 0 \
    --max-tokens 600 --max-update 900 --lr 3e-3 --warmup-updates 50 --save-dir unshuffler
step lmkit generate --model unshuffler --beam 5 --no-repeat-ngram 2 \
    --input test.source --output test.output --overwrite
step lmkit score --metric bleu --sys test.output --ref test.target

echo
paste -d '\n' <(sed 's/^/shuffled: /' test.source) <(sed 's/^/model:    /' test.output) \
    <(sed 's/^/original: /' test.target) /dev/null | sed -n 1,16p
bleu() { lmkit score --metric bleu --sys "$1" --ref test.target | awk '$1 == "bleu" { print $2 }'; }
echo "BLEU on sentences that the model never saw: $(bleu test.output)"
echo "BLEU for leaving the words as they are:     $(bleu test.source)"
