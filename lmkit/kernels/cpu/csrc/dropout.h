// Dropout that stores nothing: a number's fate is a hash of the seed and its place.
#pragma once

#include "vectors.h"

struct Dropout {
    typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
    uint64_t key;
    uint32_t threshold;
    float gain;

    // Each `stream` of a seed has places of its own.
    Dropout(Index seed, Index stream, float rate)
        : key(seed + (stream + 1) * 0x9e3779b97f4a7c15),
          threshold(std::min(double(rate) * 0x1p32, 0x1p32 - 1)),
          gain(rate < 1 ? 1 / (1 - rate) : 0) {
        key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9, key = (key ^ key >> 27) * 0x94d049bb133111eb;
        key ^= key >> 31;
    }

    // 0 or the gain, for the places from this one on.
    INLINE Floats factors(Index place) const {
        if (!threshold) return all(1);
        Words x = (counting(EACH_LANE) + uint32_t(place)) * 0x9e3779b1 + uint32_t(key);
        x = (x ^ x >> 16) * 0x7feb352d ^ uint32_t(key >> 32);
        x = (x ^ x >> 15) * 0x846ca68b;
        return x >= threshold ? all(gain) : Floats{};
    }

    template <int... LANE>
    static INLINE Words counting(std::integer_sequence<int, LANE...>) { return Words{LANE...}; }
};
