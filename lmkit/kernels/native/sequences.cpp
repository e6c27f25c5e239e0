// Attention within whole sequences that lie end to end. Keys and values serve as two weights.
#include <atomic>
#include <memory>
#include <new>

#include "softmax.h"
#include "weights.h"

namespace {

constexpr Index BLOCK = 48, DEPTH = Layout<float>::DEPTH;

struct Head {
    const float *queries, *keys, *values;
    float* results;
};

struct Shape {
    Index width, query_stride, key_stride, value_stride, result_stride;
    bool is_causal;
    float scale;
};

// Cuts one allocation into the pieces that a head of this length needs.
struct Scratch {
    std::unique_ptr<Floats[]> memory;
    float *keys{}, *values{}, *zeros{}, *queries{}, *scores{};

    Scratch(Index length, Index width) {
        length = rounded_up(length, PANEL), width = rounded_up(width, PANEL);
        Index size = 2 * length * width + (1 + BLOCK) * (length + width) + LANES;
        memory.reset(new (std::nothrow) Floats[size / LANES]);
        if (!memory) return;
        keys = (float*)memory.get(), values = keys + length * width, zeros = values + length * width;
        queries = zeros + length + width, scores = queries + BLOCK * width;
        std::fill(zeros, queries, 0.f);
    }
};

INLINE void copy_scaled(const float* from, Index count, float scale, float* to) {
    for (Index n = 0; n < count; n += LANES) store(to + n, load(from + n, count - n) * scale, count - n);
}

void attend_within(Head head, Index length, Shape shape, const Scratch& scratch) {
    Index width = shape.width;
    char *keys = (char*)scratch.keys, *values = (char*)scratch.values;
    pack(keys, FP32, length, width, head.keys, shape.key_stride, 1, 1);
    pack(values, FP32, width, length, head.values, 1, shape.value_stride, 1);
    for (Index first = 0; first < length; first += BLOCK) {
        Index rows = std::min(BLOCK, length - first), seen = length;
        // The first chunks of a packed weight are a packed weight too.
        if (shape.is_causal && width <= DEPTH) seen = std::min(length, rounded_up(first + rows, DEPTH));
        for (Index row = 0; row < rows; row++) {
            const float* query = head.queries + (first + row) * shape.query_stride;
            copy_scaled(query, width, shape.scale, scratch.queries + row * width);
        }
        Index columns = rounded_up(seen, PANEL);
        product(keys, FP32, columns, width, scratch.zeros, NONE, scratch.queries, rows, width,
                scratch.scores, 1);
        float totals[BLOCK];
        for (Index row = 0; row < rows; row++) {
            float* scores = scratch.scores + row * columns;
            Index visible = shape.is_causal ? first + row + 1 : length;
            totals[row] = soften(scores, visible, nullptr);
            std::fill(scores + visible, scores + seen, 0.f);
        }
        float* mixed = scratch.queries;
        product(values, FP32, width, seen, scratch.zeros, NONE, scratch.scores, rows, columns, mixed, 1);
        for (Index row = 0; row < rows; row++) {
            float* result = head.results + (first + row) * shape.result_stride;
            copy_scaled(mixed + row * width, width, 1 / totals[row], result);
        }
    }
}

}  // namespace

// `edges` are where each sequence starts, and where the last ends. Returns 0 if memory ran out.
EXPORT Index attend_within_sequences(const Index* edges, Index sequences, Index longest, Index heads,
                                     Index width, const float* queries, Index query_stride,
                                     const float* keys, Index key_stride, const float* values,
                                     Index value_stride, float* results, Index is_causal,
                                     Index threads, float scale) {
    Shape shape{width, query_stride, key_stride, value_stride, heads * width, bool(is_causal), scale};
    std::atomic<bool> had_memory = true;
#pragma omp parallel num_threads(threads)
    {
        Scratch scratch(longest, width);
        if (!scratch.memory) had_memory = false;
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < sequences * heads; task++) {
            Index row = edges[task / heads], at = task % heads * width;
            Head head{queries + row * query_stride + at, keys + row * key_stride + at,
                      values + row * value_stride + at, results + row * heads * width + at};
            if (scratch.memory) attend_within(head, edges[task / heads + 1] - row, shape, scratch);
        }
    }
    return had_memory;
}
