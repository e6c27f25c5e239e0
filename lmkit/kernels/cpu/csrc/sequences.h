// Attention within whole sequences that lie end to end, and its gradient.
#pragma once

#include "vectors.h"

// attention.py has the same fields.
struct Job {
    const Index *query_edges, *key_edges;
    // `in_bf16` rounds the factors of both products. It is not for the backward pass.
    Index sequences, heads, width, is_causal, in_bf16, seed;
    float scale, rate;
    float *queries, *keys, *values;
    Index query_stride, key_stride, value_stride;
    // In the backward pass, `results` holds their gradient.
    float *results, *grad_queries, *grad_keys, *grad_values;
    // For the forward pass alone, and may be null. Each head has a row of what is added to a score,
    // from a key `reach` places after its query to one as far before. It hides keys beyond `window`.
    const float* by_distance;
    Index reach, window;
};

// Takes the gradients if the job has a place for them. Returns 0 if memory ran out.
EXPORT Index attend_within_sequences(const Job* job, Index threads);
