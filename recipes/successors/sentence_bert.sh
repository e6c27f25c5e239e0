#!/usr/bin/env bash
# Sentence-BERT (Reimers and Gurevych, 2019), trained on NLI and on STS-B. Then search in SciFact, with
# that model and a published one, and reranking with a cross-encoder. DATA holds glue/, nli/ (as
# gpt/nli.sh takes it) and scifact/ (as BEIR distributes it).
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
begin . bert google-bert/bert-base-uncased "$@"

settings=(--task embedding --model "$model" --lr 2e-5 --total-batch-size 16 --warmup-ratio 0.1)
train finetune "$out/nli" "${settings[@]}" --max-epoch 1 --dataset snli \
    --train "$(path snli train)" --train "$(path glue/MNLI train)"
report SBERT-NLI "STS-B dev Spearman" \
    "$(evaluate spearman nli.jsonl glue/STS-B valid --model "$out/nli")" 80.78
training_files glue/STS-B
train finetune "$out/sts" "${settings[@]}" --max-epoch 4 --dataset glue/STS-B "${files[@]}" \
    --best-checkpoint-metric spearman
report SBERT-STSb "STS-B dev Spearman" "$(best spearman sts)" 87.44
tune cross-encoder glue/STS-B --model "$model" --lr 2e-5 --total-batch-size 16 --max-epoch 4
report "BERT as a cross-encoder" "STS-B dev Spearman" "$(best spearman cross-encoder)" none

scifact=$(folder_of scifact)
for file in corpus.jsonl queries.jsonl qrels/test.tsv; do
    [[ -z $scifact || -e $scifact/$file ]] || problem "$scifact/$file does not exist"
done
scifact=${scifact:-hf://datasets/mteb/scifact@cf10ab6856b15b0e670ef8ae5dae4e266c12d035}
# retrieve TITLE FILE PUBLISHED OPTIONS...
retrieve() {
    write_once "$out/$2" lmkit search --overwrite --output "$out/$2" --top-k 100 "${@:4}" \
        --long-texts cut --corpus "$scifact/corpus.jsonl" --input "$scifact/queries.jsonl"
    report "$1" "SciFact nDCG@10" \
        "$(scored ndcg@10 --metric retrieval --sys "$out/$2" --ref "$scifact/qrels/test.tsv")" "$3"
}
minilm=(--model "$(published sentence-transformers/all-MiniLM-L6-v2)" --index "$out/index")
reranker=cross-encoder/ms-marco-MiniLM-L6-v2
[[ -z ${SMOKE:-} ]] || reranker=$out/cross-encoder
retrieve SBERT-NLI nli-hits.jsonl none --model "$out/nli"
retrieve all-MiniLM-L6-v2 hits.jsonl "64.51 in MTEB" "${minilm[@]}"
retrieve "all-MiniLM-L6-v2, reranked" reranked.jsonl none "${minilm[@]}" --rerank-model "$reranker"
differs "The published STS-B figures are means over ten seeds."
