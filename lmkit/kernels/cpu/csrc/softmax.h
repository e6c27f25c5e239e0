#pragma once

#include "vectors.h"

// Turns scores into weights that are not yet divided by their total, and returns that.
// It overwrites the scores up to the next whole vector.
inline float soften(float* scores, Index count, const float* bias) {
    std::fill(scores + count, scores + rounded_up(count, LANES), -INFINITY);
    Floats largest = all(-INFINITY), total{};
    for (Index n = 0; n < count; n += LANES) {
        if (bias) store(scores + n, load(scores + n) + load(bias + n, count - n));
        largest = larger(largest, load(scores + n));
    }
    float top = largest_of(largest);
    for (Index n = 0; n < count; n += LANES) {
        store(scores + n, exponential(load(scores + n) - top));
        total += load(scores + n);
    }
    return total_of(total);
}
