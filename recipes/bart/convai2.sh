#!/usr/bin/env bash
# BART on ConvAI2. Usage: convai2.sh DATA OUT [MODEL]
# DATA holds ParlAI's train_ and valid_self_original_no_cands.txt (parl.ai).
# The paper gives no settings; these follow CNN/DM's. Without <s>, perplexity counts no free token.
# shellcheck source=../common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=settings.sh
source "$recipes/bart/settings.sh"
begin convai2 bart "$published_bart" "$@"

valid=$data/valid_self_original_no_cands.txt
train finetune "$out/bart" --dataset convai2 --model "$model" "${text_to_text[@]}" \
    --train "$data/train_self_original_no_cands.txt" --valid "$valid" \
    --total-tokens 16384 --max-epoch 3 --no-repeat-ngram 3 --no-add-bos
generate "$out/valid.txt" --model "$out/bart" --dataset convai2 --input "$valid"
report "BART, ConvAI2 valid F1" \
    "$(scored unigram_f1 --dataset convai2 --sys "$out/valid.txt" --ref "$valid")" 20.72
report "BART, ConvAI2 valid perplexity for each token" "$(tool best perplexity "$out/bart")" \
    "11.85 for each of ParlAI's words"
