// How a weight of (outputs, inputs) is laid out for products.
//
// It is cut into chunks of PANEL outputs by DEPTH inputs, which lie in the order that a product
// reads them in: all the panels for the first inputs, then all for the next. In a chunk, each lane
// holds one output's weights: for one input, or for two in bf16 and for four in int8.
#pragma once

#include "vectors.h"

enum Format : Index { FP32, FP16, BF16, INT8 };

constexpr int PANEL_VECTORS = REGISTERS / 8, PANEL = PANEL_VECTORS * LANES;

template <class Number>
struct Layout {
    static constexpr bool IS_INT8 = std::is_same_v<Number, int8_t>;
    static constexpr Index DEPTH = IS_INT8 ? 512 : 256;
    Index outputs, inputs;

    Index panels() const { return parts_of(outputs, PANEL); }
    // Of the chunks that start at this input. Zeros fill them up.
    Index depth(Index input) const { return std::min(DEPTH, rounded_up(inputs - input, 8)); }
    // An int8 chunk ends with each output's scale, and then with the sum of its weights.
    static Index chunk_bytes(Index depth) {
        return PANEL * (depth * sizeof(Number) + IS_INT8 * 2 * sizeof(float));
    }
    Index offset(Index input, Index panel) const {
        return input / DEPTH * panels() * chunk_bytes(DEPTH) + panel * chunk_bytes(depth(input));
    }
    Index bytes() const { return offset((inputs - 1) / DEPTH * DEPTH, panels()); }
};

template <class Work>
auto with_layout(Format format, Index outputs, Index inputs, Work work) {
    if (format == FP32) return work(Layout<float>{outputs, inputs});
    if (format == FP16) return work(Layout<Half>{outputs, inputs});
    if (format == BF16) return work(Layout<Bf16>{outputs, inputs});
    return work(Layout<int8_t>{outputs, inputs});
}
