// What inference does to each row between attentions: norms, linear layers, the activation and the
// residual sum. layers.py has the same fields.
#pragma once

#include "activations.h"
#include "matmul.h"

// With no `weight` there is no norm.
struct Norm {
    const float *weight, *bias;
    Index is_centred;
    float eps;
};

// With no `inner.packed`, there is only the `output` layer.
struct Layers {
    Norm before;
    Linear inner;
    Activation activation;
    Index is_gated;
    Linear output;
    Norm after;
};

// A thread's share at a time. More rows would not stay in its second cache.
constexpr Index CACHED_ROWS = 144;

// `added` is the residual, or null if there is none, and then no norm after it. Returns 0 if memory ran out.
EXPORT Index apply_layers(const Layers* layers, float* x, Index rows, Index x_stride, float* added, float* y,
                          Index threads);
