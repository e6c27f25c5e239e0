#!/usr/bin/env bash
# A record of how this folder was made from its four texts. Running it again would defeat the tests.
set -euo pipefail
size=(--layers 1 --width 8 --heads 2 --positions 32)
run=(corpus --arch bart-tiny "${size[@]}" --batch-size 4 --max-update 6 --log-interval 2
    --adam-eps 1e-3 --dropout 0)

# keep NAME OPTIONS...: fine-tunes, and keeps the model folder alone.
keep() {
    lmkit finetune "${@:2}" --lr 1e-2 --max-update 300 --dropout 0 --save-interval 0 \
        --save-dir whole
    mv whole/checkpoint_last "$1"
    rm -r whole "$1"/{optimizer.safetensors,training.json}
}

lmkit preprocess --train corpus.txt --layout lines --vocab-size 48 --destdir corpus
for _ in 1 2 3; do lmkit pretrain "${run[@]}" --stop-time-hours 0 --save-dir run; done
lmkit pretrain "${run[@]}" --save-dir whole
lmkit convert whole bart
rm -r whole run/.lock

lmkit preprocess --stage 1 --tokenizer bart --trainpref pairs --testpref pairs -s de -t en \
    --vocab-size 40 --destdir pairs
keep first pairs --model bart --stage 1 --source-layers 1
keep translator pairs --model first --stage 2 --max-len 20
rm -r first
lmkit generate pairs --model translator --format jsonl > translated.jsonl

lmkit preprocess --task classification --train labelled.tsv --tokenizer bart --destdir labelled
keep classifier labelled --arch bert-tiny "${size[@]}"
keep lora labelled --model bart --lora-rank 2
sed -i 's|"name": ".*/bart"|"name": "bart"|' lora/config.json
for model in classifier lora; do
    lmkit predict --model $model --input labelled.tsv > $model.jsonl
done
