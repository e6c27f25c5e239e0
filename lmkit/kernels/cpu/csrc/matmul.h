// A matmul with a packed weight. A row's result never depends on the other rows.
#pragma once

#include "weights.h"

// matmul.py has the same fields.
struct Linear {
    const char* packed;
    // With none, the result is added to what is there.
    const float* bias;
    Format format;
    Index outputs, inputs;
};

struct Matrix {
    float* first;
    Index stride;
    // Between a row's numbers. If it is not 1, then `stride` is.
    Index step = 1;

    float* operator[](Index row) const { return first + row * stride; }
    Matrix from(Index row, Index column = 0) const { return {(*this)[row] + column * step, stride, step}; }
    Matrix transposed() const { return {first, step, stride}; }
};

constexpr Index BLOCK_ROWS = 180;

void multiply(const Linear& layer, Matrix x, Index rows, Matrix y, Index threads);
