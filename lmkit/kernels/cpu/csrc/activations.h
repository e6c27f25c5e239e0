#pragma once

#include "vectors.h"

enum Activation : Index { NONE, GELU, GELU_TANH, RELU, SILU };

// Each activation is its input times a share between 0 and 1.
struct Share {
    Floats value, slope;
};

INLINE Share share_of(Floats x, Activation activation) {
    if (activation == RELU) return {x > 0 ? all(1) : Floats{}, Floats{}};
    if (activation == GELU) {
        // The normal distribution's tail. A minimax fit of its logarithm leaves it within 2e-8.
        Floats size = (Floats)((Ints)x & 0x7fffffff);
        Floats tail = power_of_two(polynomial(size, -1, -1.151106f, -.459198296f, -.0525336154f, .00712686591f,
                                              -1.91703992e-4f, -1.61293647e-4f, 3.37377787e-5f, -2.33494598e-6f));
        return {x < 0 ? tail : 1 - tail, exponential(x * x * -0.5f) * 0.39894228f};
    }
    Floats rate = activation == SILU ? all(1) : polynomial(x * x, 1.59576912f, 0.0713548163f);
    Floats sigmoid = 1 / (1 + exponential(smaller(-x * rate, all(64))));
    if (activation == GELU_TANH) rate = polynomial(x * x, 1.59576912f, 3 * 0.0713548163f);
    return {sigmoid, sigmoid * (1 - sigmoid) * rate};
}

// A gated row of `x` is twice as wide, and its second half scales the first. `y` may be `x`.
inline void activate_row(const float* x, float* y, Index width, Activation activation, bool is_gated) {
    with_constant<SILU>(activation, [&](auto KIND) {
        for_vectors(width, [&](Index n, Index lanes) {
            Floats input = load(x + n, lanes), result = input * share_of(input, Activation(KIND())).value;
            store(y + n, is_gated ? result * load(x + width + n, lanes) : result, lanes);
        });
    });
}
