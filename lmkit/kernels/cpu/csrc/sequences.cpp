// Each task is one head of one sequence. Scores have a row for each key and a lane for each query,
// so that the softmax never combines lanes. The backward pass works the weights out again.
#include "sequences.h"

#include "dropout.h"
#include "matmul.h"
#include "threads.h"

namespace {

constexpr Index BLOCK = 64, BLOCK_STRIDE = BLOCK + 16;
constexpr int TILE_ROWS = 6;

// With PAIRS, each number of `a` and `b` stands for two in bf16.
template <int ROWS, int VECTORS, bool PAIRS>
void tile(Matrix a, Matrix b, Index depth, Matrix to, bool adds) {
    Floats sums[ROWS][VECTORS] = {};
    for (Index n = 0; n < depth; n++) {
        Floats others[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) others[v] = load(b[n] + v * LANES);
        UNROLLED for (int row = 0; row < ROWS; row++) {
            Floats own = (Floats)(*(int32_t*)&a[row][n * a.step] + Ints{});
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums[row][v] = PAIRS ? add_pair_products(sums[row][v], (Ints)own, (Ints)others[v])
                                     : multiply_add(own, others[v], sums[row][v]);
            }
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            store(to[row] + v * LANES, adds ? sums[row][v] + load(to[row] + v * LANES) : sums[row][v]);
        }
    }
}

// `b` and the result have room for whole vectors.
template <bool PAIRS = false>
__attribute__((flatten)) void times(Matrix a, Index rows, Index depth, Matrix b, Index columns, Matrix to,
                                    bool adds = false) {
    for (Index column = 0; column < columns; column += PANEL) {
        with_constant<PANEL_VECTORS>(parts_of(columns - column, LANES), [&](auto VECTORS) {
            for (Index row = 0; row < rows; row += TILE_ROWS) {
                with_constant<TILE_ROWS>(rows - row, [&](auto ROWS) {
                    tile<ROWS(), decltype(VECTORS)::value, PAIRS>(a.from(row), b.from(0, column), depth,
                                                                  to.from(row, column), adds);
                });
            }
        });
    }
}

// For a product along the rows, in bf16: each two vectors of a row become one.
void pair_columns(Matrix from, Index rows, Index columns, Matrix to, float scale = 1) {
    for (Index row = 0; row < rows; row++) {
        for (Index n = 0; n < columns; n += 2 * LANES) {
            Floats first = load(from[row] + n, columns - n), second = load(from[row] + n + LANES, columns - n - LANES);
            store(to[row] + n / 2, paired(first * scale, second * scale));
        }
    }
}

// For a product down the columns: each two rows become one. `to` may be `from`.
void pair_rows(Matrix from, Index rows, Index columns, Matrix to) {
    for (Index row = 0; row < rows; row += 2) {
        for (Index n = 0; n < columns; n += LANES) {
            Floats second = load(from[row + 1] + n, row + 1 < rows ? columns - n : 0);
            store(to[row / 2] + n, paired(load(from[row] + n, columns - n), second));
        }
    }
}

// One thread's copies of a head's numbers, which lie close together and are filled up with zeros.
class Head {
    const Job& job;
    float* memory;
    const Index longest, width = job.width, wide = rounded_up(width, LANES);
    Index used = 0, first_query = 0, first_key = 0, query_count = 0, key_count = 0, column = 0;
    Matrix across = rows(wide, BLOCK_STRIDE), mixed = rows(BLOCK, wide), keys = rows(longest, wide);
    Matrix values = rows(longest, wide), scores = rows(longest, BLOCK_STRIDE);
    Matrix plain = rows(BLOCK, wide), grad_scores = rows(longest, BLOCK_STRIDE);
    Matrix grad_keys = rows(longest, wide), grad_values = rows(longest, wide);
    // The keys before this one are too far from the block's queries. `scores` starts after them.
    Index skipped = 0;
    // One over the total of each query's weights.
    float factors[BLOCK];

    Matrix rows(Index count, Index stride) { return {memory + std::exchange(used, used + count * stride), stride}; }
    Matrix given(float* numbers, Index stride, Index row) const { return Matrix{numbers, stride}.from(row, column); }
    Matrix whole(float* numbers, Index row) const { return given(numbers, job.heads * width, row); }
    Matrix queries(Index first) const { return given(job.queries, job.query_stride, first_query + first); }
    Dropout dropout_of(Index key) const { return {job.seed, (first_key + key) * job.heads + column / width, job.rate}; }

    void take(Matrix from, Index count, Matrix to, float scale = 1) const {
        for (Index row = 0, width = this->width; row < count; row++) {
            for_vectors(width, [&](Index n, Index lanes) { store(to[row] + n, load(from[row] + n, lanes) * scale); });
        }
    }
    void give(Matrix from, Index count, Matrix to, const float* scales = nullptr) const {
        for (Index row = 0, width = this->width; row < count; row++) {
            float scale = scales ? scales[row] : 1;
            for_vectors(width, [&](Index n, Index lanes) { store(to[row] + n, load(from[row] + n) * scale, lanes); });
        }
    }
    // The product of each of the `seen` rows of `a` with each of the `count` rows of `b`.
    void compare(Matrix a, Index seen, Matrix b, Index count, Matrix to) const {
        Index depth = job.in_bf16 ? rounded_up(width, 2 * LANES) / 2 : width;
        if (job.in_bf16) pair_columns(b, count, width, plain), b = plain;
        copy_transposed(b.first, b.stride, count, depth, across.first, across.stride);
        (job.in_bf16 ? times<true> : times<false>)(a, seen, depth, across, count, to, false);
    }

    // Fills `scores` with a block's weights, not yet multiplied by `factors`. Returns the keys that it sees.
    Index weigh(Index first, Index count) {
        Index seen = job.is_causal ? first + count : key_count;
        if (job.by_distance) {
            skipped = std::max<Index>(first - job.window, 0) / 2 * 2;  // In bf16, values lie in pairs.
            seen = std::min(seen, first + count + job.window) - skipped;
        }
        compare(keys.from(skipped), seen, queries(first), count, scores);
        if (job.by_distance) add_by_distance(first - skipped, count, seen);
        for (Index own = first - skipped, key = own; job.is_causal && key < seen; key++) {
            std::fill_n(scores[key], key - own, -INFINITY);
        }
        for (Index query = 0; query < count; query += PANEL) {
            with_constant<PANEL_VECTORS>(parts_of(count - query, LANES), [&](auto VECTORS) {
                soften<VECTORS()>(scores.from(0, query), seen, query, first + query == 0);
            });
        }
        return seen;
    }

    void add_by_distance(Index first, Index count, Index seen) {
        const float* level = job.by_distance + column / width * (2 * job.reach + 1) + job.reach;
        for (Index key = 0; key < seen; key++) {
            for (Index n = 0; n < count; n += LANES) {
                Floats added = load(level + first + n - key, count - n);
                store(scores[key] + n, multiply_add(added, all(LOG2_E), load(scores[key] + n)));
            }
        }
    }

    // The exponentials leave the memory idle, so with `fetches` the next head is fetched among them.
    template <int VECTORS>
    void soften(Matrix own, Index seen, Index query, bool fetches) {
        Floats largest[VECTORS], totals[VECTORS] = {};
        UNROLLED for (int v = 0; v < VECTORS; v++) largest[v] = all(-INFINITY);
        for (Index key = 0; key < seen; key++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) largest[v] = larger(largest[v], load(own[key] + v * LANES));
        }
        const Index next = fetches ? width : 0, ahead = column + width == job.heads * width ? key_count : 0;
        const Index shift = ahead ? -column : width;
        const Matrix later[] = {queries(ahead), given(job.keys, job.key_stride, first_key + ahead),
                                given(job.values, job.value_stride, first_key + ahead),
                                whole(job.results, first_query + ahead)};
        for (Index key = 0; key < seen; key++) {
            for (Index n = 0; n < next; n += CACHE_LINE / sizeof(float)) {
                UNROLLED for (const Matrix& each : later) prefetch(each[key] + shift + n);
            }
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Floats weights = power_of_two(load(own[key] + v * LANES) - largest[v]);
                store(own[key] + v * LANES, weights), totals[v] += weights;
            }
        }
        UNROLLED for (int v = 0; v < VECTORS; v++) store(factors + query + v * LANES, 1 / totals[v]);
    }

    void forward() {
        for (Index first = 0; first < query_count; first += BLOCK) {
            Index count = std::min(BLOCK, query_count - first), seen = weigh(first, count);
            for (Index key = 0; key < seen && job.rate; key++) {
                Dropout dropout = dropout_of(key);
                for (Index n = 0; n < count; n += LANES) {
                    store(scores[key] + n, load(scores[key] + n) * dropout.factors(first + n));
                }
            }
            if (job.in_bf16) {
                pair_rows(scores, seen, rounded_up(count, LANES), scores);
                times<true>(scores.transposed(), count, parts_of(seen, 2), values.from(skipped / 2), width, mixed);
            } else {
                times(scores.transposed(), count, seen, values.from(skipped), width, mixed);
            }
            give(mixed, count, whole(job.results, first_query + first), factors);
        }
    }

    void backward() {
        std::fill_n(grad_keys.first, key_count * wide, 0.f);
        std::fill_n(grad_values.first, key_count * wide, 0.f);
        for (Index first = 0; first < query_count; first += BLOCK) {
            Index count = std::min(BLOCK, query_count - first), seen = weigh(first, count);
            take(whole(job.results, first_query + first), count, plain);
            compare(values, seen, plain, count, grad_scores);
            through_softmax(first, count, seen);
            times(scores, seen, count, plain, width, grad_values, true);
            take(queries(first), count, plain, job.scale);
            times(grad_scores, seen, count, plain, width, grad_keys, true);
            times(grad_scores.transposed(), count, seen, keys, width, mixed);
            std::fill_n(factors, count, 1 / LOG2_E);
            give(mixed, count, whole(job.grad_queries, first_query + first), factors);
        }
        give(grad_keys, key_count, whole(job.grad_keys, first_key));
        give(grad_values, key_count, whole(job.grad_values, first_key));
    }

    // Leaves the weights after dropout in `scores`, and the scores' gradient in `grad_scores`.
    void through_softmax(Index first, Index count, Index seen) {
        Floats means[BLOCK / LANES] = {};
        for (Index key = 0; key < seen; key++) {
            Dropout dropout = dropout_of(key);
            for (Index n = 0; n < count; n += LANES) {
                Floats kept = load(scores[key] + n) * load(factors + n) * dropout.factors(first + n);
                means[n / LANES] += kept * load(grad_scores[key] + n);
            }
        }
        for (Index key = 0; key < seen; key++) {
            Dropout dropout = dropout_of(key);
            for (Index n = 0; n < count; n += LANES) {
                Floats weight = load(scores[key] + n) * load(factors + n), kept = weight * dropout.factors(first + n);
                store(grad_scores[key] + n, kept * load(grad_scores[key] + n) - weight * means[n / LANES]);
                store(scores[key] + n, kept);
            }
        }
    }

  public:
    static Index size_for(const Job& job, Index longest) {
        Index wide = rounded_up(job.width, LANES);
        return (4 * longest + 2 * BLOCK) * wide + (2 * longest + wide) * BLOCK_STRIDE;
    }
    Head(const Job& job, Index longest, float* memory) : job(job), memory(memory), longest(longest) {}

    void run(Index sequence, Index head) {
        const Index *own = job.query_edges + sequence, *seen = job.key_edges + sequence;
        first_query = own[0] - job.query_edges[0], query_count = own[1] - own[0];
        first_key = seen[0] - job.key_edges[0], key_count = seen[1] - seen[0];
        column = head * width;
        Matrix own_keys = given(job.keys, job.key_stride, first_key);
        Matrix own_values = given(job.values, job.value_stride, first_key);
        float scale = job.scale * LOG2_E;  // Scores then come out as powers of two.
        if (job.in_bf16) {
            pair_columns(own_keys, key_count, width, keys, scale);
            pair_rows(own_values, key_count, width, values);
        } else {
            take(own_keys, key_count, keys, scale);
            take(own_values, key_count, values);
        }
        job.grad_queries ? backward() : forward();
    }
};

}  // namespace

EXPORT Index attend_within_sequences(const Job* job, Index threads) {
    Index tasks = job->sequences * job->heads, together = std::max<Index>(tasks / threads / 16, 1), longest = 0;
    for (Index n = 0; n < job->sequences; n++) longest = std::max(longest, job->key_edges[n + 1] - job->key_edges[n]);
    Index floats = Head::size_for(*job, longest);
    return in_threads_with_scratch(tasks, threads, floats, together, [&](Index task, float* scratch) {
        Head(*job, longest, scratch).run(task / job->heads, task % job->heads);
    });
}
