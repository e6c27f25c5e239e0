// Shares work among torch's OpenMP threads.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "vectors.h"

// Calls `work` with each number below `count`. Even a team of one thread takes a while to form.
template <class Work>
void in_threads(Index count, Index threads, Work work) {
    if (threads == 1 || count <= 1) {
        for (Index number = 0; number < count; number++) work(number);
        return;
    }
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Index number = 0; number < count; number++) work(number);
}

// Memory for `count` floats, aligned for vectors. It is empty if memory ran out.
inline std::unique_ptr<Floats[]> scratch_of(Index count) {
    return std::unique_ptr<Floats[]>(new (std::nothrow) Floats[parts_of(count, LANES)]);
}

// Like `in_threads`, but `work` also gets its thread's own `floats` of memory, and a thread takes
// `together` numbers at a time. Returns false if memory ran out.
template <class Work>
bool in_threads_with_scratch(Index count, Index threads, Index floats, Index together, Work work) {
    std::atomic<Index> next = 0;
    std::atomic<bool> had_memory = true;
    in_threads(std::min(count, threads), threads, [&](Index) {
        auto scratch = scratch_of(floats);
        if (!scratch) return void(had_memory = false);
        for (Index first; (first = next.fetch_add(together)) < count;) {
            for (Index n = first; n < std::min(first + together, count); n++) work(n, (float*)scratch.get());
        }
    });
    return had_memory;
}
