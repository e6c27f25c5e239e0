// A linear layer and its activation. A row's result never depends on the other rows.
//
// A block of rows stays in the second cache, a chunk of the weight in the first, and a tile of the
// result in registers. Each chunk is fetched from memory while the one before it is multiplied.
#include "weights.h"

namespace {

constexpr Index BLOCK_ROWS = 180, WIDEST_TASK = 1024, WORTH_THREADS = 1 << 16;
// With this many tiles to use it, widening a chunk once is cheaper than doing so in each.
constexpr Index WORTH_WIDENING = 12;
template <class Number>
constexpr int TILE_ROWS = Layout<Number>::IS_INT8 && WEIGHT_LEVELS < 127 ? 4 + REGISTERS / 32 : 6;

// A row's inputs for one chunk. The padding keeps rows from meeting in the cache.
template <class Number>
struct alignas(CACHE_LINE) Row {
    float inputs[Layout<Number>::DEPTH + 16];

    void take(const float* from, Index count, Index depth) {
        for (Index n = 0; n < depth; n += LANES) store(inputs + n, load(from + n, count - n));
    }
};

// An input is `lowest` + `scale` x its level. An outlier so blurs only its own row and chunk.
template <>
struct alignas(CACHE_LINE) Row<int8_t> {
    uint8_t levels[Layout<int8_t>::DEPTH];
    float lowest, scale;

    void take(const float* from, Index count, Index depth) {
        Floats low{}, high{}, total{};
        for (Index n = 0; n < count; n += LANES) {
            Floats x = load(from + n, count - n);
            low = smaller(low, x), high = larger(high, x), total += x;
        }
        // The total hands on any input that is not a number.
        scale = std::max(largest_of(high) + largest_of(-low), 1e-30f) / INPUT_LEVELS + total_of(total) * 0;
        // Many inputs lie at zero, which therefore gets a level of its own.
        float zero = std::nearbyint(largest_of(-low) / scale), factor = 1 / scale;
        lowest = -zero * scale;
        alignas(CACHE_LINE) int32_t wide[Layout<int8_t>::DEPTH];
        for (Index n = 0; n < rounded_up(depth, 32); n += LANES) {
            Floats level = multiply_add(load(from + n, count - n), all(factor), all(zero));
            level = smaller(larger(level, Floats{}), all(INPUT_LEVELS));
            write_lanes(wide + n, nearest(level), LANES);
        }
        for (Index n = 0; n < depth; n += 32) std::copy_n(wide + n, 32, levels + n);
    }
};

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
constexpr int INPUTS_PER_FETCH = 4;

template <int ROWS, class Number, class Weight>
INLINE void multiply(const Row<Number>* rows, const Weight* chunk, Index depth, Ahead ahead,
                     Floats (&sums)[ROWS][PANEL_VECTORS]) {
    for (Index first = 0; first < depth; first += INPUTS_PER_FETCH) {
        ahead.fetch<INPUTS_PER_FETCH * PANEL * sizeof(Number)>();
        UNROLLED for (int n = 0; n < INPUTS_PER_FETCH; n++) {
            Floats weights[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                weights[v] = load(chunk + (first + n) * PANEL + v * LANES);
            }
            UNROLLED for (int row = 0; row < ROWS; row++) {
                Floats input = all(rows[row].inputs[first + n]);
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    sums[row][v] = multiply_add(input, weights[v], sums[row][v]);
                }
            }
        }
    }
}

template <int ROWS>
INLINE void multiply(const Row<int8_t>* rows, const int8_t* chunk, Index depth, Ahead ahead,
                     Floats (&sums)[ROWS][PANEL_VECTORS]) {
    Ints levels[ROWS][PANEL_VECTORS] = {};
    ahead.step *= 8 / INPUTS_PER_FETCH;
    for (Index first = 0; first < depth; first += 8) {
        ahead.fetch<8 * PANEL>();
        const int32_t* fours = (const int32_t*)(chunk + first * PANEL);
        UNROLLED for (int row = 0; row < ROWS; row++) {
            int32_t eight[2];
            std::memcpy(&eight[0], rows[row].levels + first, 4);
            std::memcpy(&eight[1], rows[row].levels + first + 4, 4);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                levels[row][v] = add_byte_products(
                    levels[row][v], {eight[0] + Ints{}, eight[1] + Ints{}},
                    {read_lanes<Ints>(fours + v * LANES, LANES),
                     read_lanes<Ints>(fours + PANEL + v * LANES, LANES)});
            }
        }
    }
    const float* scales = (const float*)(chunk + depth * PANEL);
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            sums[row][v] = multiply_add(as_floats(levels[row][v]) * rows[row].scale, load(scales + v * LANES),
                                        load(scales + PANEL + v * LANES) * rows[row].lowest);
        }
    }
}

// Where a tile's sums go, and what they are added to: the bias, or the sums so far.
struct Target {
    float* results;
    const float* before;
    Index stride, before_stride, columns;
};

template <int ROWS, class Number, class Weight>
__attribute__((noinline)) void tile(const Row<Number>* rows, const Weight* chunk, Index depth,
                                    Ahead ahead, const Target& to) {
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int n = 0; n < PANEL; n += CACHE_LINE / 4) {
            __builtin_prefetch(to.results + row * to.stride + n, 1);
        }
    }
    Floats sums[ROWS][PANEL_VECTORS] = {};
    multiply<ROWS>(rows, chunk, depth, ahead, sums);
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            Floats before = load(to.before + row * to.before_stride + v * LANES);
            store(to.results + row * to.stride + v * LANES, before + sums[row][v]);
        }
    }
}

struct Matmul {
    const char* packed;
    const float *bias, *x;
    float* y;
    Index x_stride;
    Activation activation;
    // Between a row's inputs. If it is not 1, then `x_stride` is.
    Index x_step = 1;
};

template <class Number, class Weight>
void tiles(const Row<Number>* rows, Index count, const Weight* chunk, Index depth, const char* next,
           Target to) {
    Index left = parts_of(count, TILE_ROWS<Number>);
    Ahead ahead{next, parts_of(INPUTS_PER_FETCH * PANEL * sizeof(Number), left)};
    for (; left; left--) {
        Index height = parts_of(count, left);
        with_constant<TILE_ROWS<Number>>(height, [&](auto ROWS) {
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
        rows += height, count -= height, ahead.place += ahead.step * depth / INPUTS_PER_FETCH;
        to.results += height * to.stride, to.before += height * to.before_stride;
    }
}

template <class Number>
void block(Layout<Number> layout, Matmul matmul, Index count, Index first_panel, Index end_panel) {
    Row<Number> rows[BLOCK_ROWS];
    for (Index input = 0; input < layout.inputs; input += layout.DEPTH) {
        Index depth = layout.depth(input);
        Index given = std::min(depth, layout.inputs - input);
        for (Index row = 0; row < count && matmul.x_step == 1; row++) {
            rows[row].take(matmul.x + row * matmul.x_stride + input, given, depth);
        }
        if (matmul.x_step != 1) {
            copy_transposed(matmul.x + input * matmul.x_step, matmul.x_step, given, count, (float*)rows,
                            sizeof *rows / sizeof(float));
            for (Index row = 0; row < count; row++) {
                std::fill((float*)(rows + row) + given, (float*)(rows + row) + depth, 0.f);
            }
        }
        for (Index panel = first_panel; panel < end_panel; panel++) {
            auto chunk = (const Number*)(matmul.packed + layout.offset(input, panel));
            const char* next = matmul.packed + (panel + 1 < end_panel ? layout.offset(input, panel + 1)
                                                 : layout.offset(input + layout.DEPTH, first_panel));
            Index column = panel * PANEL, columns = std::min<Index>(PANEL, layout.outputs - column);
            float* results = matmul.y + column;
            bool adds = input || !matmul.bias;
            Target to{results, adds ? results : matmul.bias + column, layout.outputs,
                      adds ? layout.outputs : 0, columns};
            if constexpr (std::is_same_v<Number, Half>) {
                if (count >= WORTH_WIDENING * TILE_ROWS<Half>) {
                    alignas(CACHE_LINE) float wide[Layout<Half>::DEPTH * PANEL];
                    for (Index n = 0; n < depth * PANEL; n += LANES) store(wide + n, load(chunk + n));
                    tiles(rows, count, wide, depth, next, to);
                    continue;
                }
            }
            tiles(rows, count, chunk, depth, next, to);
        }
    }
    Index end = std::min(end_panel * PANEL, layout.outputs);
    for (Index row = 0; row < count && matmul.activation; row++) {
        float* results = matmul.y + row * layout.outputs;
        for (Index n = first_panel * PANEL; n < end; n += LANES) {
            store(results + n, activated(load(results + n, end - n), matmul.activation), end - n);
        }
    }
}

template <class Number>
Index share_out(Layout<Number> layout, Matmul matmul, Index rows, Index threads) {
    if (rows * layout.inputs * layout.outputs < WORTH_THREADS) threads = 1;
    Index blocks = parts_of(rows, BLOCK_ROWS), panels = layout.panels();
    Index slices = parts_of(layout.outputs, WIDEST_TASK);
    while (slices < panels && blocks * slices % threads && blocks * slices < 8 * threads) slices++;
    in_threads(blocks * slices, threads, [&](Index task) {
        Index slice = task % slices, number = task / slices;
        Index first = rows * number / blocks, end = rows * (number + 1) / blocks;
        Matmul part = matmul;
        part.x += first * matmul.x_stride, part.y += first * layout.outputs;
        block(layout, part, end - first, panels * slice / slices, panels * (slice + 1) / slices);
    });
    return 1;
}

}  // namespace

EXPORT Index matmul(const char* packed, Format format, Index outputs, Index inputs, const float* bias,
                     Activation activation, const float* x, Index rows, Index x_stride, float* y,
                     Index threads) {
    return with_layout(format, outputs, inputs, [&](auto layout) {
        return share_out(layout, {packed, bias, x, y, x_stride, activation}, rows, threads);
    });
}

// For training, where `x` may be transposed. With no `bias`, the result is added to `y`.
EXPORT Index strided_matmul(const char* packed, Index outputs, Index inputs, const float* bias,
                             const float* x, Index rows, Index x_stride, Index x_step, float* y,
                             Index threads) {
    return share_out(Layout<float>{outputs, inputs}, {packed, bias, x, y, x_stride, NONE, x_step}, rows, threads);
}
