// One matmul for all formats: only `take` and `add_products` differ.
//
// A block of rows stays in the second cache, a chunk of the weight in the first, and a tile of the
// result in registers. Each chunk is fetched from memory while the one before it is multiplied.
#include "matmul.h"

#include "threads.h"

namespace {

constexpr Index WIDEST_TASK = 1024, WORTH_THREADS = 1 << 16;
// With this many tiles to use it, widening a chunk once is cheaper than doing so in each.
constexpr Index WORTH_WIDENING = 12;
// One step of a tile takes so many vectors of weights for each vector of sums.
template <class Number>
constexpr int STEP_VECTORS = Layout<Number>::IS_INT8 ? BYTE_VECTORS : 1;
template <class Number>
constexpr int TILE_ROWS = STEP_VECTORS<Number> > 1 ? 4 + REGISTERS / 32 : 6;

// The rows' inputs for one chunk. In int8, each row's `Scale` follows them.
template <class Input>
struct Rows {
    // The padding keeps rows from meeting in the cache.
    static constexpr Index ROOM = (sizeof(Input) == 1 ? 512 : 256) + CACHE_LINE / sizeof(Input);
    Input* first;
    Index stride = ROOM;

    Input* operator[](Index row) const { return first + row * stride; }
};

// An input is `lowest` + `step` x its level. An outlier so blurs only its own row and chunk.
struct Scale {
    float lowest, step;
};
INLINE Scale& scale_of(uint8_t* row) { return *(Scale*)(row + Layout<int8_t>::DEPTH); }

// Brings `given` inputs of each row into `room`, and fills them up to `depth`.
template <class Input>
Rows<Input> take(Matrix x, Index count, Index given, Index depth, Input* room) {
    Rows<Input> rows{room};
    if constexpr (std::is_same_v<Input, float>) {
        if (x.step == 1 && given == depth && x.stride % 512) return {x.first, x.stride};
        if (x.step != 1) copy_transposed(x.first, x.step, given, count, room, rows.stride);
    } else if (x.step != 1) {
        float wide[BLOCK_ROWS * Rows<float>::ROOM];
        return take({wide, take(x, count, given, depth, wide).stride}, count, given, depth, room);
    }
    for (Index row = 0; row < count; row++) {
        for_vectors(x.step == 1 ? given : 0, [&](Index n, Index lanes) { store(rows[row] + n, load(x[row] + n, lanes)); });
        std::fill(rows[row] + given, rows[row] + depth, Input{});
    }
    return rows;
}

// Beyond `given` the weights are zero, so any levels will do. Several rows go through each stage
// together, as one row's steps all wait for each other.
Rows<uint8_t> take(Matrix x, Index count, Index given, Index, uint8_t* room) {
    constexpr int TOGETHER = 4;
    Rows<uint8_t> rows{room};
    for (Index first = 0; first < count; first += TOGETHER) {
        Index own[TOGETHER];
        Floats low[TOGETHER] = {}, high[TOGETHER] = {}, total[TOGETHER] = {}, factor[TOGETHER], zero[TOGETHER];
        UNROLLED for (int k = 0; k < TOGETHER; k++) own[k] = std::min(first + k, count - 1);
        for_vectors(given, [&](Index n, Index lanes) {
            UNROLLED for (int k = 0; k < TOGETHER; k++) {
                Floats input = load(x[own[k]] + n, lanes);
                low[k] = smaller(low[k], input), high[k] = larger(high[k], input), total[k] += input;
            }
        });
        UNROLLED for (int k = 0; k < TOGETHER; k++) {
            float below = largest_of(-low[k]), range = std::max(largest_of(high[k]) + below, 1e-30f);
            // The total hands on any input that is not a number.
            float step = range / INPUT_LEVELS + total_of(total[k]) * 0;
            // Many inputs lie at zero, which therefore gets a level of its own. Rounding to it moves
            // the others by up to half a level, and the margin keeps the highest from going over.
            factor[k] = all((INPUT_LEVELS - 0.001f) / range);
            zero[k] = multiply_add(all(below), factor[k], all(ROUNDER));
            scale_of(rows[own[k]]) = {(ROUNDER - zero[k][0]) * step, step};
        }
        for_vectors(given, [&](Index n, Index lanes) {
            UNROLLED for (int k = 0; k < TOGETHER; k++) {
                store(rows[own[k]] + n, (Ints)multiply_add(load(x[own[k]] + n, lanes), factor[k], zero[k]));
            }
        });
    }
    return rows;
}

// The share of the next chunk that one tile fetches.
struct Ahead {
    const char* place;
    Index step;

    template <int BYTES>
    INLINE void fetch() {
        UNROLLED for (int n = 0; n < BYTES; n += CACHE_LINE) {
            if (n == 0 || n < step) prefetch(place + n);
        }
        place += step;
    }
};
template <class Number>
constexpr int INPUTS_PER_FETCH = std::is_same_v<Number, float> ? 4 : 8;

// What one lane holds of a row's inputs, in every lane.
INLINE Floats spread(const float* inputs) { return all(*inputs); }
template <class Narrow>
INLINE Ints spread(const Narrow* inputs) {
    int32_t lane;
    return std::memcpy(&lane, inputs, sizeof lane), lane + Ints{};
}

INLINE Floats load_weights(const float* from) { return load(from); }
INLINE Floats load_weights(const Half* from) { return load(from); }
template <class Narrow>
INLINE Ints load_weights(const Narrow* from) { return read_lanes<Ints>((const int32_t*)from, LANES); }

INLINE Floats add_products(Floats sums, const Floats (&inputs)[1], const Floats (&weights)[1]) {
    return multiply_add(inputs[0], weights[0], sums);
}
INLINE Floats add_products(Floats sums, const Ints (&inputs)[1], const Ints (&weights)[1]) {
    return add_pair_products(sums, inputs[0], weights[0]);
}
INLINE Ints add_products(Ints sums, const Ints (&inputs)[BYTE_VECTORS], const Ints (&weights)[BYTE_VECTORS]) {
    return add_byte_products(sums, inputs, weights);
}

template <int ROWS, class Input, class Weight, class Sums>
INLINE void accumulate(Rows<Input> rows, const Weight* chunk, Index depth, Ahead ahead, Matrix results,
                       Sums (&sums)[ROWS][PANEL_VECTORS]) {
    constexpr int PER_LANE = 4 / sizeof(Input), VECTORS = STEP_VECTORS<Weight>, RUN = INPUTS_PER_FETCH<Weight>;
    constexpr unsigned LINES = parts_of(PANEL * sizeof(float), CACHE_LINE);
    for (Index first = 0; first < depth; first += RUN) {
        // The place for the results is fetched a line at a time, as a burst would stall the loads.
        if (unsigned line = uint64_t(first) / RUN; line < ROWS * LINES) {
            __builtin_prefetch(results[line / LINES] + line % LINES * CACHE_LINE / sizeof(float), 1);
        }
        ahead.fetch<RUN * PANEL * sizeof(Weight)>();
        UNROLLED for (int n = 0; n < RUN; n += PER_LANE * VECTORS) {
            decltype(load_weights(chunk)) weights[PANEL_VECTORS][VECTORS], inputs[VECTORS];
            UNROLLED for (int k = 0; k < PANEL_VECTORS * VECTORS; k++) {
                weights[k % PANEL_VECTORS][k / PANEL_VECTORS] =
                    load_weights(chunk + (first + n) * PANEL + k * LANES * PER_LANE);
            }
            UNROLLED for (int row = 0; row < ROWS; row++) {
                UNROLLED for (int k = 0; k < VECTORS; k++) {
                    inputs[k] = spread(rows[row] + first + n + k * PER_LANE);
                }
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    sums[row][v] = add_products(sums[row][v], inputs, weights[v]);
                }
            }
        }
    }
}

// Where a tile's sums go, and what they are added to: the bias, or the sums so far.
struct Target {
    float* results;
    const float* before;
    Index stride, before_stride, columns;
};

template <int ROWS, class Input, class Weight>
__attribute__((noinline)) void tile(Rows<Input> rows, const Weight* chunk, Index depth,
                                    Ahead ahead, const Target& target) {
    constexpr bool IS_INT8 = Layout<Weight>::IS_INT8;
    std::conditional_t<IS_INT8, Ints, Floats> sums[ROWS][PANEL_VECTORS] = {};
    accumulate<ROWS>(rows, chunk, depth, ahead, {target.results, target.stride}, sums);
    const Target to = target;
    const float* scales = (const float*)(chunk + depth * PANEL);
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            Floats result = load(to.before + row * to.before_stride + v * LANES);
            if constexpr (IS_INT8) {
                Scale scale = scale_of(rows[row]);
                result = multiply_add(load(scales + PANEL + v * LANES), all(scale.lowest), result);
                result = multiply_add(as_floats(sums[row][v]) * scale.step, load(scales + v * LANES), result);
            } else {
                result += sums[row][v];
            }
            store(to.results + row * to.stride + v * LANES, result);
        }
    }
}

// Each tile fetches its share of `next`, whose numbers are of the type `Stored`.
template <class Stored, class Input, class Weight>
void tiles(Rows<Input> rows, Index count, const Weight* chunk, Index depth, const char* next, Target to) {
    Index left = parts_of(count, TILE_ROWS<Weight>);
    Ahead ahead{next, parts_of(INPUTS_PER_FETCH<Weight> * PANEL * sizeof(Stored), left)};
    for (; left; left--) {
        Index height = parts_of(count, left);
        with_constant<TILE_ROWS<Weight>>(height, [&](auto ROWS) {
            if (to.columns >= PANEL) return tile<ROWS()>(rows, chunk, depth, ahead, to);
            float edge[ROWS()][PANEL] = {};
            for (int row = 0; row < height; row++) {
                std::copy_n(to.before + row * to.before_stride, to.columns, edge[row]);
            }
            tile<ROWS()>(rows, chunk, depth, ahead, {edge[0], edge[0], PANEL, PANEL, PANEL});
            for (int row = 0; row < height; row++) {
                std::copy_n(edge[row], to.columns, to.results + row * to.stride);
            }
        });
        rows.first = rows[height], count -= height, ahead.place += ahead.step * depth / INPUTS_PER_FETCH<Weight>;
        to.results += height * to.stride, to.before += height * to.before_stride;
    }
}

template <class Number>
void block(Layout<Number> layout, const Linear& layer, Matrix x, Index count, Matrix y, Index first_panel,
           Index end_panel) {
    constexpr bool IS_HALF = std::is_same_v<Number, Half>;
    using Input = std::conditional_t<IS_HALF, float, std::conditional_t<Layout<Number>::IS_INT8, uint8_t, Number>>;
    alignas(CACHE_LINE) Input room[BLOCK_ROWS * Rows<Input>::ROOM];
    for (Index input = 0; input < layout.inputs; input += layout.DEPTH) {
        Index depth = layout.depth(input);
        Rows<Input> rows = take(x.from(0, input), count, std::min(depth, layout.inputs - input), depth, room);
        for (Index panel = first_panel; panel < end_panel; panel++) {
            auto chunk = (const Number*)(layer.packed + layout.offset(input, panel));
            const char* next = layer.packed + (panel + 1 < end_panel ? layout.offset(input, panel + 1)
                                                : layout.offset(input + layout.DEPTH, first_panel));
            Index column = panel * PANEL, columns = std::min<Index>(PANEL, layout.outputs - column);
            float* results = y.first + column;
            bool adds = input || !layer.bias;
            Target to{results, adds ? results : layer.bias + column, y.stride, adds ? y.stride : 0, columns};
            if constexpr (IS_HALF) {
                if (count >= WORTH_WIDENING * TILE_ROWS<float>) {
                    alignas(CACHE_LINE) float wide[Layout<Half>::DEPTH * PANEL];
                    for (Index n = 0; n < depth * PANEL; n += LANES) store(wide + n, load(chunk + n));
                    tiles<Half>(rows, count, wide, depth, next, to);
                    continue;
                }
            }
            tiles<Number>(rows, count, chunk, depth, next, to);
        }
    }
}

}  // namespace

void multiply(const Linear& layer, Matrix x, Index rows, Matrix y, Index threads) {
    if (rows * layer.inputs * layer.outputs < WORTH_THREADS) threads = 1;
    Index blocks = parts_of(rows, BLOCK_ROWS), panels = parts_of(layer.outputs, PANEL);
    Index slices = parts_of(layer.outputs, WIDEST_TASK);
    while (slices < panels && blocks * slices % threads && blocks * slices < 8 * threads) slices++;
    in_threads(blocks * slices, threads, [&](Index task) {
        Index slice = task % slices, number = task / slices;
        Index first = rows * number / blocks, end = rows * (number + 1) / blocks;
        with_layout(layer.format, layer.outputs, layer.inputs, [&](auto layout) {
            block(layout, layer, x.from(first), end - first, y.from(first), panels * slice / slices,
                  panels * (slice + 1) / slices);
        });
    });
}

// For training, where `x` may be transposed. It takes fp32 and bf16.
EXPORT Index matmul(const Linear* layer, float* x, Index rows, Index x_stride, Index x_step, float* y,
                    Index threads) {
    multiply(*layer, {x, x_stride, x_step}, rows, {y, layer->outputs}, threads);
    return 1;
}
