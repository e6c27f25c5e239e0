// Attention of a few queries over entries of a cache, which is (entries, 2, heads, width).
//
// Memory sets the pace. Each entry is read once for all the queries, several heads at a time, and
// is fetched a few entries before it is needed.
#include "threads.h"

namespace {

constexpr int MOST_QUERIES = 5, USUAL_WIDTH = 64;
constexpr Index MOST_HEADS = 16, WORTH_THREADS = 1 << 14;

// One group's share of the work. Pointers are at its first query and head.
template <class Number>
struct Task {
    const Number* cache;
    const Index* entries;
    const float *queries, *bias;
    float* results;
    Index count, heads, all_heads, width, query_stride, bias_head_stride;
    float scale;

    const Number* entry(Index n) const {
        return cache + entries[std::min(n, count - 1)] * 2 * all_heads * width;
    }
};

template <int WIDTH, class Number>
INLINE void fetch(const Number* place, Index width) {
    UNROLLED for (Index n = 0; n < (WIDTH ? WIDTH : width); n += CACHE_LINE / sizeof(Number)) {
        prefetch(place + n);
    }
}

// Turns scores into weights that are not yet divided by their total, and returns that.
// It overwrites the scores up to the next whole vector.
float soften(float* scores, Index count, const float* bias) {
    std::fill(scores + count, scores + rounded_up(count, LANES), -INFINITY);
    Floats largest = all(-INFINITY), total{};
    for (Index n = 0; n < count; n += LANES) {
        if (bias) store(scores + n, load(scores + n) + load(bias + n, count - n));
        largest = larger(largest, load(scores + n));
    }
    float top = largest_of(largest);
    for (Index n = 0; n < count; n += LANES) {
        store(scores + n, exponential(load(scores + n) - top));
        total += load(scores + n);
    }
    return total_of(total);
}

// `queries` are (heads, QUERIES, vectors), and `scores` (heads, QUERIES, `room`).
template <int QUERIES, int WIDTH, class Number>
void score(const Task<Number>& task, const Floats* queries, float* scores, Index room) {
    const Index width = WIDTH ? WIDTH : task.width, vectors = parts_of(width, LANES);
    for (Index first = 0; first < task.count; first += LANES) {
        const Number *keys[LANES], *later[LANES];
        for (int n = 0; n < LANES; n++) {
            keys[n] = task.entry(first + n);
            later[n] = first + LANES < task.count ? task.entry(first + LANES + n)
                                                  : task.entry(n) + task.all_heads * width;
        }
        for (Index head = 0; head < task.heads; head++) {
            Floats products[QUERIES][LANES];
            for (int n = 0; n < LANES; n += 2) {
                fetch<WIDTH>(later[n] + head * width, width);
                fetch<WIDTH>(later[n + 1] + head * width, width);
                Floats sums[QUERIES][2] = {};
                for (Index v = 0; v < vectors; v++) {
                    Index at = head * width + v * LANES, lanes = WIDTH ? LANES : width - v * LANES;
                    Floats pair[] = {load(keys[n] + at, lanes), load(keys[n + 1] + at, lanes)};
                    UNROLLED for (int q = 0; q < QUERIES; q++) {
                        Floats query = queries[(head * QUERIES + q) * vectors + v];
                        sums[q][0] = multiply_add(query, pair[0], sums[q][0]);
                        sums[q][1] = multiply_add(query, pair[1], sums[q][1]);
                    }
                }
                UNROLLED for (int q = 0; q < QUERIES; q++) {
                    products[q][n] = sums[q][0], products[q][n + 1] = sums[q][1];
                }
            }
            for (int q = 0; q < QUERIES; q++) {
                store(scores + (head * QUERIES + q) * room + first, totals_of(products[q]));
            }
        }
    }
}

// Adds the weighted values to `mixed`, which is (heads, QUERIES, vectors).
template <int QUERIES, int WIDTH, class Number>
void mix(const Task<Number>& task, const float* weights, Index room, Floats* mixed) {
    constexpr int RUN = 8, TOGETHER = !WIDTH ? 1 : QUERIES < 3 || REGISTERS > 16 ? 4 : 2;
    const Index width = WIDTH ? WIDTH : task.width, vectors = parts_of(width, LANES);
    for (Index first = 0; first < task.count; first += RUN) {
        const Number *values[RUN], *later[RUN];
        for (int n = 0; n < RUN; n++) {
            values[n] = task.entry(first + n) + task.all_heads * width;
            later[n] = task.entry(first + RUN + n) + task.all_heads * width;
        }
        Index run = std::min<Index>(RUN, task.count - first);
        for (Index head = 0; head < task.heads; head++) {
            for (Index start = 0; start < vectors; start += TOGETHER) {
                Index at = head * width + start * LANES, lanes = WIDTH ? LANES : width - start * LANES;
                Floats sums[QUERIES][TOGETHER], *kept = mixed + head * QUERIES * vectors + start;
                UNROLLED for (int q = 0; q < QUERIES; q++) {
                    UNROLLED for (int v = 0; v < TOGETHER; v++) sums[q][v] = kept[q * vectors + v];
                }
                for (Index n = 0; n < run; n++) {
                    fetch<TOGETHER * LANES>(later[n] + at, width);
                    Floats value[TOGETHER];
                    UNROLLED for (int v = 0; v < TOGETHER; v++) {
                        value[v] = load(values[n] + at + v * LANES, lanes);
                    }
                    UNROLLED for (int q = 0; q < QUERIES; q++) {
                        Floats weight = all(weights[(head * QUERIES + q) * room + first + n]);
                        UNROLLED for (int v = 0; v < TOGETHER; v++) {
                            sums[q][v] = multiply_add(weight, value[v], sums[q][v]);
                        }
                    }
                }
                UNROLLED for (int q = 0; q < QUERIES; q++) {
                    UNROLLED for (int v = 0; v < TOGETHER; v++) kept[q * vectors + v] = sums[q][v];
                }
            }
        }
    }
}

// An odd number of cache lines, so that rows of scores do not meet in the cache.
Index room_for(Index count) { return rounded_up(count, 32) + 16; }

template <int QUERIES, int WIDTH, class Number>
void run(const Task<Number>& task, Floats* scratch) {
    Index vectors = parts_of(task.width, LANES), rows = task.heads * QUERIES, room = room_for(task.count);
    float *scores = (float*)(scratch + rows * vectors), totals[MOST_HEADS * QUERIES];
    for (Index row = 0; row < rows; row++) {
        const float* query = task.queries + row % QUERIES * task.query_stride + row / QUERIES * task.width;
        for (Index v = 0; v < vectors; v++) {
            scratch[row * vectors + v] = load(query + v * LANES, task.width - v * LANES) * task.scale;
        }
    }
    score<QUERIES, WIDTH>(task, scratch, scores, room);
    for (Index row = 0; row < rows; row++) {
        const float* bias = task.bias ? task.bias + row / QUERIES * task.bias_head_stride : nullptr;
        totals[row] = soften(scores + row * room, task.count, bias);
    }
    std::fill_n(scratch, rows * vectors, Floats{});
    mix<QUERIES, WIDTH>(task, scores, room, scratch);
    for (Index row = 0; row < rows; row++) {
        float* result = task.results + (row % QUERIES * task.all_heads + row / QUERIES) * task.width;
        for (Index v = 0; v < vectors; v++) {
            store(result + v * LANES, scratch[row * vectors + v] / totals[row], task.width - v * LANES);
        }
    }
}

// `whole` describes the first group, with all its heads and with its padding.
template <class Number>
bool share_out(Task<Number> whole, Index groups, Index queries, Index bias_stride, Index threads) {
    if (groups * queries * whole.count * whole.heads * whole.width < WORTH_THREADS) threads = 1;
    Index slices = parts_of(whole.heads, MOST_HEADS), turns = parts_of(queries, MOST_QUERIES);
    while (slices < whole.heads && groups * turns * slices < threads) slices++;
    Index tasks = groups * slices * turns, neighbours = std::clamp<Index>(tasks / threads / 4, 1, 8);
    Index vectors = parts_of(whole.width, LANES) + room_for(whole.count) / LANES;
    Index rows = parts_of(whole.heads, slices) * std::min<Index>(queries, MOST_QUERIES);
    // Neighbours are beams of one input, which share most of their entries.
    return in_threads_with_scratch(tasks, threads, rows * vectors * LANES, neighbours, [&](Index number, float* scratch) {
        Index turn = number % turns, slice = number / turns % slices, group = number / turns / slices;
        Index head = whole.heads * slice / slices, query = queries * turn / turns;
        Task<Number> task = whole;
        task.entries += group * whole.count;
        while (task.count > 1 && !*task.entries) task.entries++, task.count--;
        task.heads = whole.heads * (slice + 1) / slices - head;
        task.cache += head * whole.width;
        task.queries += (group * queries + query) * whole.query_stride + head * whole.width;
        task.results += ((group * queries + query) * whole.heads + head) * whole.width;
        if (task.bias) {
            task.bias += group * bias_stride + head * whole.bias_head_stride + whole.count - task.count;
        }
        with_constant<MOST_QUERIES>(queries * (turn + 1) / turns - query, [&](auto QUERIES) {
            if (task.width == USUAL_WIDTH) return run<QUERIES(), USUAL_WIDTH>(task, (Floats*)scratch);
            run<QUERIES(), 0>(task, (Floats*)scratch);
        });
    });
}

template <class Work>
auto with_cache(void* cache, Index number_bytes, Work work) {
    return number_bytes == sizeof(Half) ? work((Half*)cache) : work((float*)cache);
}

}  // namespace

// `entries` are (groups, count), with any zeros for padding first. Returns 0 if memory ran out.
EXPORT Index attend(void* cache, Index number_bytes, Index heads, Index width, const Index* entries,
                    Index groups, Index count, const float* queries, Index queries_per_group,
                    Index query_stride, const float* bias, Index bias_stride, Index bias_head_stride,
                    float* results, Index threads, float scale) {
    return with_cache(cache, number_bytes, [&](auto* numbers) {
        Task<std::remove_pointer_t<decltype(numbers)>> whole{
            numbers, entries, queries, bias, results, count, heads, heads, width, query_stride,
            bias_head_stride, scale};
        return share_out(whole, groups, queries_per_group, bias_stride, threads);
    });
}

// Writes each row's keys and values, of `size` numbers each, into its entry.
EXPORT Index write_cache(void* cache, Index number_bytes, Index size, const Index* entries, Index rows,
                      const float* keys, Index key_stride, const float* values, Index value_stride,
                      Index threads) {
    return with_cache(cache, number_bytes, [&](auto* numbers) {
#pragma omp parallel for num_threads(threads) if (rows * size > WORTH_THREADS)
        for (Index row = 0; row < rows; row++) {
            auto* entry = numbers + entries[row] * 2 * size;
            for (Index n = 0; n < size; n += LANES) {
                store(entry + n, load(keys + row * key_stride + n, size - n), size - n);
                store(entry + size + n, load(values + row * value_stride + n, size - n), size - n);
            }
        }
        return 1;
    });
}
