// A whole Transformer block in inference. Each thread takes a few sequences through all of it, so
// their states never leave its cache, and it waits for no other thread on the way.
#include <vector>

#include "layers.h"
#include "sequences.h"
#include "threads.h"

namespace {

// layers.py has the same fields.
struct Block {
    const Layers *qkv, *output, *feed_forward;
    Index heads, attends_in_bf16;
    float scale;
};

// The sequences between `edges[0]` and `edges[count]`.
bool run(const Block& block, const Index* edges, Index count, bool is_causal, float* x, Index threads) {
    Index rows = edges[count] - edges[0], width = block.output->output.outputs, inner = block.output->output.inputs;
    x += edges[0] * width;
    auto middle = scratch_of(rows * width), wide = scratch_of(rows * 4 * inner);
    if (!middle || !wide) return false;
    float *states = (float*)middle.get(), *qkv = (float*)wide.get(), *mixed = qkv + rows * 3 * inner;
    Job job{edges, edges, count, block.heads, inner / block.heads, is_causal, block.attends_in_bf16, 0, block.scale, 0,
            qkv, qkv + inner, qkv + 2 * inner, 3 * inner, 3 * inner, 3 * inner, mixed};
    bool has_attended = apply_layers(block.qkv, x, rows, width, nullptr, qkv, threads) &&
                        attend_within_sequences(&job, threads) &&
                        apply_layers(block.output, mixed, rows, inner, x, states, threads);
    wide.reset();  // The feed-forward layer then gets memory that is in the cache.
    return has_attended && apply_layers(block.feed_forward, states, rows, width, states, x, threads);
}

}  // namespace

// The results take the place of `x`, which is still in the cache. Returns 0 if memory ran out.
EXPORT Index apply_block(const Block* block, const Index* edges, Index sequences, Index is_causal, float* x,
                         Index threads) {
    std::vector<Index> starts{0};
    for (Index n = 1; n < sequences; n++) {
        if (edges[n + 1] - edges[starts.back()] > CACHED_ROWS) starts.push_back(n);
    }
    // The groups that would leave some threads idle are done by all of them together.
    Index alone = (starts.size() - 1) / threads * threads, rest = starts[alone];
    std::atomic<bool> had_memory = true;
    in_threads(alone, threads, [&](Index n) {
        if (!run(*block, edges + starts[n], starts[n + 1] - starts[n], is_causal, x, 1)) had_memory = false;
    });
    return had_memory && run(*block, edges + rest, sequences - rest, is_causal, x, threads);
}
