// What a training step does between its products, each in one pass over a row.
#include "activations.h"
#include "dropout.h"
#include "threads.h"

namespace {

template <class Work>
Index for_rows(Index rows, Index width, Index threads, Work work) {
    Index together = parts_of(1 << 14, width);
    in_threads(parts_of(rows, together), threads, [&](Index task) {
        for (Index row = task * together; row < std::min(rows, (task + 1) * together); row++) work(row);
    });
    return 1;
}

}  // namespace

// `added` may be null.
EXPORT Index drop(const float* x, const float* added, float* y, Index rows, Index width, Index seed,
                  Index threads, float rate) {
    return for_rows(rows, width, threads, [=](Index row) {
        Dropout dropout(seed, row, rate);
        for (Index n = 0, at = row * width; n < width; n += LANES, at += LANES) {
            Floats kept = load(x + at, width - n) * dropout.factors(n);
            store(y + at, added ? kept + load(added + at, width - n) : kept, width - n);
        }
    });
}

// A gated row of `x` is twice as wide, and its second half scales the first.
EXPORT Index activate(const float* x, float* y, Index rows, Index width, Activation activation,
                      Index is_gated, Index threads) {
    return for_rows(rows, width, threads, [=](Index row) {
        activate_row(x + row * width * (1 + is_gated), y + row * width, width, activation, is_gated);
    });
}

EXPORT Index activate_backward(const float* x, const float* grad_y, float* grad_x, Index rows, Index width,
                               Activation activation, Index is_gated, Index threads) {
    return for_rows(rows, width, threads, [=](Index row) {
        for (Index n = 0, at = row * width * (1 + is_gated); n < width; n += LANES, at += LANES) {
            Floats input = load(x + at, width - n), gradient = load(grad_y + row * width + n, width - n);
            Share share = share_of(input, activation);
            if (is_gated) {
                store(grad_x + at + width, gradient * input * share.value, width - n);
                gradient *= load(x + at + width, width - n);
            }
            store(grad_x + at, gradient * multiply_add(input, share.slope, share.value), width - n);
        }
    });
}

// Turns the first `turning` heads of each row, and copies the rest. A `sign` of -1 turns them back.
EXPORT Index rotate(const float* x, const float* cosines, const float* sines, float* y, Index rows,
                    Index heads, Index turning, Index width, Index threads, float sign) {
    return for_rows(rows, heads * width, threads, [=](Index row) {
        Index half = width / 2, at = row * heads * width;
        for (Index head = 0; head < turning; head++, at += width) {
            for (Index n = 0; n < half; n += LANES) {
                Floats cosine = load(cosines + row * width + n, half - n);
                Floats sine = load(sines + row * width + n, half - n) * sign;
                Floats a = load(x + at + n, half - n), b = load(x + at + half + n, half - n);
                store(y + at + n, a * cosine - b * sine, half - n);
                store(y + at + half + n, b * cosine + a * sine, half - n);
            }
        }
        std::copy_n(x + at, (heads - turning) * width, y + at);
    });
}

// Leaves the loss' gradient in the place of the logits. `spreads` are the losses of an even target.
EXPORT Index cross_entropy(float* logits, const Index* targets, float* losses, float* spreads, Index rows,
                           Index tokens, Index threads, float smoothing) {
    return for_rows(rows, tokens, threads, [=](Index row) {
        float *own = logits + row * tokens, gold = own[targets[row]];
        Index whole = tokens / LANES * LANES;
        Floats last = all(-INFINITY), sum = load(own + whole, tokens - whole), total{};
        for (Index n = whole; n < tokens; n++) last[n - whole] = own[n];
        Floats largest = last;
        for (Index n = 0; n < whole; n += LANES) largest = larger(largest, load(own + n)), sum += load(own + n);
        float top = largest_of(largest);
        for (Index n = 0; n < tokens; n += LANES) {
            Floats weights = exponential((n < whole ? load(own + n) : last) - top);
            store(own + n, weights, tokens - n);
            total += weights;
        }
        float logarithm = std::log(total_of(total)), factor = 1 / total_of(total);
        losses[row] = top - gold + logarithm;
        spreads[row] = smoothing ? top - total_of(sum) / tokens + logarithm : 0;
        for (Index n = 0; n < tokens; n += LANES) {
            store(own + n, load(own + n, tokens - n) * factor - smoothing / tokens, tokens - n);
        }
        own[targets[row]] += smoothing - 1;
    });
}
