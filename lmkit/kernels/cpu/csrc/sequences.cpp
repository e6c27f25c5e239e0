// Attention within whole sequences that lie end to end, and its gradient.
//
// Each task is one head of one sequence. The backward pass works the weights out again.
#include <atomic>
#include <memory>
#include <new>

#include "dropout.h"
#include "softmax.h"

namespace {

constexpr Index BLOCK = 48;
constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, PANEL = TILE_VECTORS * LANES;

struct Rows {
    float* first;
    Index stride, step = 1;

    float* operator[](Index row) const { return first + row * stride; }
    Rows from(Index row, Index column = 0) const { return {(*this)[row] + column * step, stride, step}; }
    Rows transposed() const { return {first, step, stride}; }
};

template <int ROWS, int VECTORS>
void tile(Rows a, Rows b, Index depth, Rows to, bool adds) {
    Floats sums[ROWS][VECTORS] = {};
    for (Index n = 0; n < depth; n++) {
        Floats others[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) others[v] = load(b[n] + v * LANES);
        UNROLLED for (int row = 0; row < ROWS; row++) {
            Floats own = all(a[row][n * a.step]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[row][v] = multiply_add(own, others[v], sums[row][v]);
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            store(to[row] + v * LANES, adds ? sums[row][v] + load(to[row] + v * LANES) : sums[row][v]);
        }
    }
}

// `b` is in panels that lie `panel_size` apart. It and the result have room for whole vectors.
void multiply(Rows a, Index rows, Index depth, Rows b, Index panel_size, Index columns, Rows to,
              bool adds = false) {
    for (Index column = 0; column < columns; column += PANEL, b.first += panel_size) {
        with_constant<TILE_VECTORS>(parts_of(columns - column, LANES), [&](auto VECTORS) {
            for (Index row = 0; row < rows; row += TILE_ROWS) {
                with_constant<TILE_ROWS>(rows - row, [&](auto ROWS) {
                    tile<ROWS(), decltype(VECTORS)::value>(a.from(row), b, depth, to.from(row, column), adds);
                });
            }
        });
    }
}

// native_attention.py has the same fields.
struct Job {
    const Index *query_edges, *key_edges;
    Index sequences, longest, heads, width, is_causal, seed;
    float scale, rate;
    float *queries, *keys, *values;
    Index query_stride, key_stride, value_stride;
    // In the backward pass, `results` holds their gradient.
    float *results, *grad_queries, *grad_keys, *grad_values;
};

// One thread's copies of a head's numbers, which lie close together and are filled up with zeros.
class Head {
    const Job& job;
    float* memory;
    Index width = job.width, wide = rounded_up(width, LANES), longest = rounded_up(job.longest, PANEL);
    Index used = 0, first_query = 0, first_key = 0, query_count = 0, key_count = 0, column = 0;
    Rows keys_across = rows(longest, wide), values = rows(longest, wide), queries = rows(BLOCK, wide);
    Rows scores = rows(BLOCK, longest + LANES), mixed = rows(BLOCK, wide);
    Rows keys = rows(longest, wide), values_across = rows(longest, wide), grad_results = rows(BLOCK, wide);
    Rows grad_scores = rows(BLOCK, longest + LANES), grad_keys = rows(longest, wide), grad_values = rows(longest, wide);
    float totals[BLOCK];

    Rows rows(Index count, Index stride) { return {memory + std::exchange(used, used + count * stride), stride}; }
    Rows given(float* numbers, Index stride, Index row) const { return Rows{numbers, stride}.from(row, column); }
    Rows whole(float* numbers, Index row) const { return given(numbers, job.heads * width, row); }

    void take(Rows from, Index count, Rows to, float scale = 1) const {
        for (Index row = 0; row < count; row++) {
            for (Index n = 0; n < width; n += LANES) store(to[row] + n, load(from[row] + n, width - n) * scale);
        }
    }
    void give(Rows from, Index count, Rows to, float scale = 1) const {
        for (Index row = 0; row < count; row++) {
            for (Index n = 0; n < width; n += LANES) store(to[row] + n, load(from[row] + n) * scale, width - n);
        }
    }
    void take_across(Rows from, Rows to) const {
        for (Index key = 0; key < key_count; key += PANEL) {
            copy_transposed(from[key], from.stride, std::min<Index>(PANEL, key_count - key), width, to[key], PANEL);
        }
    }
    void times_across(Rows a, Index count, Rows across, Index seen, Rows to) const {
        multiply(a, count, width, {across.first, PANEL}, PANEL * wide, seen, to);
    }

    // Fills `scores` with a block's weights, not yet divided by `totals`. Returns the keys that it sees.
    Index weigh(Index first, Index count) {
        Index seen = job.is_causal ? first + count : key_count;
        take(given(job.queries, job.query_stride, first_query + first), count, queries, job.scale);
        times_across(queries, count, keys_across, seen, scores);
        for (Index row = 0; row < count; row++) {
            Index visible = job.is_causal ? first + row + 1 : seen;
            totals[row] = soften(scores[row], visible, nullptr);
            std::fill(scores[row] + visible, scores[row] + rounded_up(seen, LANES), 0.f);
        }
        return seen;
    }
    Dropout dropout_of(Index query) const {
        return {job.seed, (first_query + query) * job.heads + column / width, job.rate};
    }

    void forward() {
        take(given(job.values, job.value_stride, first_key), key_count, values);
        for (Index first = 0; first < query_count; first += BLOCK) {
            Index count = std::min(BLOCK, query_count - first), seen = weigh(first, count);
            for (Index row = 0; row < count && job.rate; row++) {
                Dropout dropout = dropout_of(first + row);
                for (Index n = 0; n < seen; n += LANES) store(scores[row] + n, load(scores[row] + n) * dropout.factors(n));
            }
            multiply(scores, count, seen, values, PANEL, width, mixed);
            for (Index row = 0; row < count; row++) {
                give(mixed.from(row), 1, whole(job.results, first_query + first + row), 1 / totals[row]);
            }
        }
    }

    void backward() {
        take(given(job.keys, job.key_stride, first_key), key_count, keys);
        take_across(given(job.values, job.value_stride, first_key), values_across);
        std::fill_n(grad_keys.first, key_count * wide, 0.f);
        std::fill_n(grad_values.first, key_count * wide, 0.f);
        for (Index first = 0; first < query_count; first += BLOCK) {
            Index count = std::min(BLOCK, query_count - first), seen = weigh(first, count);
            take(whole(job.results, first_query + first), count, grad_results);
            times_across(grad_results, count, values_across, seen, grad_scores);
            for (Index row = 0; row < count; row++) through_softmax(row, seen, dropout_of(first + row));
            multiply(scores.transposed(), seen, count, grad_results, PANEL, width, grad_values, true);
            multiply(grad_scores.transposed(), seen, count, queries, PANEL, width, grad_keys, true);
            multiply(grad_scores, count, seen, keys, PANEL, width, mixed);
            give(mixed, count, whole(job.grad_queries, first_query + first), job.scale);
        }
        give(grad_keys, key_count, whole(job.grad_keys, first_key));
        give(grad_values, key_count, whole(job.grad_values, first_key));
    }

    // Leaves the weights after dropout in `scores`, and the scores' gradient in `grad_scores`.
    void through_softmax(Index row, Index seen, Dropout dropout) {
        float *weights = scores[row], *gradients = grad_scores[row], factor = 1 / totals[row];
        Floats sum{};
        for (Index n = 0; n < seen; n += LANES) {
            sum += load(weights + n) * dropout.factors(n) * load(gradients + n);
        }
        float mean = total_of(sum) * factor;
        for (Index n = 0; n < seen; n += LANES) {
            Floats weight = load(weights + n) * factor, kept = weight * dropout.factors(n);
            store(gradients + n, kept * load(gradients + n) - weight * mean);
            store(weights + n, kept);
        }
    }

  public:
    static Index size_for(const Job& job) {
        Index wide = rounded_up(job.width, LANES), longest = rounded_up(job.longest, PANEL);
        return (6 * longest + 3 * BLOCK) * wide + 2 * BLOCK * (longest + LANES);
    }
    Head(const Job& job, float* memory) : job(job), memory(memory) {}

    void run(Index sequence, Index head) {
        first_query = job.query_edges[sequence], query_count = job.query_edges[sequence + 1] - first_query;
        first_key = job.key_edges[sequence], key_count = job.key_edges[sequence + 1] - first_key;
        column = head * width;
        take_across(given(job.keys, job.key_stride, first_key), keys_across);
        job.grad_queries ? backward() : forward();
    }
};

}  // namespace

// Takes the gradients if the job has a place for them. Returns 0 if memory ran out.
EXPORT Index attend_within_sequences(const Job* job, Index threads) {
    std::atomic<bool> had_memory = true;
#pragma omp parallel num_threads(threads)
    {
        std::unique_ptr<Floats[]> memory(new (std::nothrow) Floats[Head::size_for(*job) / LANES]);
        if (!memory) had_memory = false;
        Head head(*job, (float*)memory.get());
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < job->sequences * job->heads; task++) {
            if (memory) head.run(task / job->heads, task % job->heads);
        }
    }
    return had_memory;
}
