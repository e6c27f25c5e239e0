# shellcheck shell=bash disable=SC2034
# The paper's fine-tuning settings.
published_gpt=openai-community/openai-gpt
settings=(--total-batch-size 32 --max-epoch 3 --lr 6.25e-5 --warmup-ratio 0.002
    --lr-scheduler gpt-linear --adam-betas "0.9,0.999" --clip-norm 1)
