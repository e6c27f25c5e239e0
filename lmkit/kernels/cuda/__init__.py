"""FlashAttention, Triton's attention and CUDA graphs."""
