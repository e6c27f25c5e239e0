// From a step's logits to the best ways to extend an input's beams.
#include "threads.h"

namespace {

// A logit that is not a number, or is infinitely large, makes the whole row so.
void normalise(float* logits, Index tokens) {
    Index whole = tokens / LANES * LANES;
    Floats last = all(-INFINITY), total{};
    for (Index n = whole; n < tokens; n++) last[n - whole] = logits[n];
    Floats largest = last;
    for (Index n = 0; n < whole; n += LANES) largest = larger(largest, load(logits + n));
    float top = largest_of(largest);
    for (Index n = 0; n < whole; n += LANES) total += exponential(load(logits + n) - top);
    float logarithm = std::log(total_of(total + exponential(last - top)));
    for (Index n = 0; n < tokens; n += LANES) {
        store(logits + n, load(logits + n, tokens - n) - top - logarithm, tokens - n);
    }
}

void choose(const float* log_probs, const float* sums, Index beams, Index tokens, Index count,
            float* best, Index* places) {
    std::fill_n(best, count, -INFINITY);
    std::fill_n(places, count, 0);
    for (Index beam = 0; beam < beams; beam++) {
        for (Index first = 0; first < tokens; first += LANES) {
            Floats totals = load(log_probs + beam * tokens + first, tokens - first) + sums[beam];
            if (!any(~(totals <= best[count - 1]))) continue;
            for (Index lane = 0; lane < std::min<Index>(LANES, tokens - first); lane++) {
                float total = totals[lane];
                if (std::isnan(total)) return void(best[0] = total);
                if (total <= best[count - 1]) continue;
                Index rank = count - 1;
                for (; rank && best[rank - 1] < total; rank--) {
                    best[rank] = best[rank - 1], places[rank] = places[rank - 1];
                }
                best[rank] = total, places[rank] = beam * tokens + first + lane;
            }
        }
    }
}

}  // namespace

EXPORT Index log_softmax(float* logits, Index rows, Index tokens, Index threads) {
    in_threads(rows, threads, [&](Index row) { normalise(logits + row * tokens, tokens); });
    return 1;
}

EXPORT Index candidates(const float* log_probs, const float* sums, Index inputs, Index beams, Index tokens,
                        Index count, float* best, Index* places, Index threads) {
    in_threads(inputs, threads, [&](Index input) {
        choose(log_probs + input * beams * tokens, sums + input * beams, beams, tokens, count,
               best + input * count, places + input * count);
    });
    return 1;
}
