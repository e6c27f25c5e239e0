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
        // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun.
        Floats t = 1 / polynomial(larger(x, -x), 1, 0.231641888f), bell = exponential(x * x * -0.5f);
        Floats tail = polynomial(t, 0, .127414796f, -.142248368f, .710706871f, -.726576014f, .530702715f) * bell;
        return {x < 0 ? tail : 1 - tail, bell * 0.39894228f};
    }
    Floats rate = activation == SILU ? all(1) : polynomial(x * x, 1.59576912f, 0.0713548163f);
    Floats sigmoid = 1 / (1 + exponential(-x * rate));
    if (activation == GELU_TANH) rate = polynomial(x * x, 1.59576912f, 3 * 0.0713548163f);
    return {sigmoid, sigmoid * (1 - sigmoid) * rate};
}

INLINE Floats activated(Floats x, Activation activation) { return x * share_of(x, activation).value; }
