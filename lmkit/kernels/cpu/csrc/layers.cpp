// A thread takes a block of rows through all the layers while it is in the cache.
#include "layers.h"

#include "threads.h"

namespace {

// With fewer rows than this for each thread, the threads divide each weight among them instead.
constexpr Index FEWEST_ROWS = 48, WORTH_THREADS = 1 << 13;

// Writes the norm of `x` + `added`, either of which may be left out. `y` may be `x`.
void add_and_normalise(const Norm& norm, const float* x, const float* added, float* y, Index width) {
    // Two sums take turns, so that each addition need not wait for the last.
    Floats total{}, other{};
    for_vectors(width, [&](Index n, Index lanes) {
        Floats sum = added ? load(x + n, lanes) + load(added + n, lanes) : load(x + n, lanes);
        store(y + n, sum, lanes), total = std::exchange(other, total + sum);
    });
    if (!norm.weight) return;
    float mean = norm.is_centred ? total_of(total + other) / width : 0;
    total = other = Floats{};
    for_vectors(width, [&](Index n, Index lanes) {
        Floats centred = first_lanes(load(y + n, lanes) - mean, lanes);
        total = std::exchange(other, multiply_add(centred, centred, total));
    });
    float factor = 1 / std::sqrt(total_of(total + other) / width + norm.eps);
    const float *weight = norm.weight, *bias = norm.bias;
    for_vectors(width, [&](Index n, Index lanes) {
        Floats unit = (load(y + n, lanes) - mean) * factor;
        store(y + n, multiply_add(unit, load(weight + n, lanes), load(bias + n, lanes)), lanes);
    });
}

template <class Work>
void for_rows(Index rows, Index width, Index threads, Work work) {
    Index parts = rows * width < WORTH_THREADS ? 1 : threads;
    in_threads(parts, threads, [&](Index part) {
        for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) work(row);
    });
}

Index inputs_of(const Layers& layers) { return (layers.inner.packed ? layers.inner : layers.output).inputs; }
// An odd number of cache lines, so that rows do not meet in the cache.
Index stride_for(Index width) { return rounded_up(width, 32) + 16; }
Index scratch_per_row(const Layers& layers) {
    return stride_for(layers.before.weight ? inputs_of(layers) : 0) + stride_for(layers.inner.outputs);
}

void run(const Layers& layers, Matrix x, Matrix added, Index rows, Matrix y, float* scratch, Index threads) {
    Matrix inner{scratch, stride_for(layers.inner.outputs)};
    if (Index width = inputs_of(layers); layers.before.weight) {
        Matrix normed{inner[rows], stride_for(width)};
        for_rows(rows, width, threads, [&](Index row) {
            add_and_normalise(layers.before, x[row], nullptr, normed[row], width);
        });
        x = normed;
    }
    if (Index width = layers.output.inputs; layers.inner.packed) {
        multiply(layers.inner, x, rows, inner, threads);
        for_rows(rows, width, threads, [&](Index row) {
            activate_row(inner[row], inner[row], width, layers.activation, layers.is_gated);
        });
        x = inner;
    }
    multiply(layers.output, x, rows, y, threads);
    if (Index width = layers.output.outputs; added.first) {
        for_rows(rows, width, threads, [&](Index row) {
            add_and_normalise(layers.after, y[row], added[row], y[row], width);
        });
    }
}

}  // namespace

EXPORT Index apply_layers(const Layers* layers, float* x, Index rows, Index x_stride, float* added, float* y,
                          Index threads) {
    Index width = layers->output.outputs, per_row = scratch_per_row(*layers);
    Matrix inputs{x, x_stride}, residual{added, added ? width : 0}, results{y, width};
    if (rows < FEWEST_ROWS * threads) {
        auto scratch = scratch_of(rows * per_row);
        if (scratch) run(*layers, inputs, residual, rows, results, (float*)scratch.get(), threads);
        return bool(scratch);
    }
    Index blocks = rounded_up(parts_of(rows, CACHED_ROWS), threads);
    return in_threads_with_scratch(blocks, threads, CACHED_ROWS * per_row, 1, [&](Index block, float* scratch) {
        Index first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
        run(*layers, inputs.from(first), residual.from(first), count, results.from(first), scratch, 1);
    });
}
