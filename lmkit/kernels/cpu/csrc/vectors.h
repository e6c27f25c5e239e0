// All that depends on the processor. setup.py compiles the kernels once for each kind.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int CACHE_LINE = 64;

using Index = int64_t;
enum class Half : uint16_t {};
enum class Bf16 : uint16_t {};
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

constexpr Index parts_of(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index rounded_up(Index count, Index size) { return parts_of(count, size) * size; }

// Calls `work` with `count`, from 1 to MOST, as a constant.
template <int MOST, class Work>
INLINE void with_constant(Index count, Work work) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_constant<MOST - 1>(count, work);
    }
    work(std::integral_constant<int, MOST>());
}

// Calls `work` with the start and the lanes of each vector among `count` numbers. It is compiled
// apart for whole vectors, whose loads then need no test.
template <class Work>
__attribute__((flatten)) inline void for_vectors(Index count, Work work) {
    Index n = 0;
    for (; n + LANES <= count; n += LANES) work(n, LANES);
    if (n < count) work(n, count - n);
}

INLINE Floats all(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a < b ? b : a; }
INLINE Floats smaller(Floats a, Floats b) { return a > b ? b : a; }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE void prefetch(const void* place) { __builtin_prefetch(place, 0, 2); }

// Spelled out, so that a row is rounded alike in a tile of any height.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE Floats widened(Halves x) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)x);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)x);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)x);
#else
    Ints bits = __builtin_convertvector(x, Ints);
    Floats size = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
    return (Floats)((Ints)(size < 65536 ? size : all(NAN)) | (bits & 0x8000) << 16);
#endif
}

INLINE Halves narrowed(Floats x) {
#if defined(__AVX512F__)
    return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (Halves)vcvt_f16_f32(x);
#else
    Floats size = (Floats)((Ints)x & 0x7fffffff);
    Ints bits = (Ints)((size < 65536 ? size : all(65536)) * 0x1p-112f);
    bits = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    return __builtin_convertvector(bits | ((Ints)x >> 16 & 0x8000), Halves);
#endif
}

// The nearest bf16, in each lane's upper half. Of two that are as near, it is the even one.
INLINE Ints as_bf16(Floats x) {
    Ints bits = (Ints)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (x == x ? rounded : (Ints)all(NAN)) & ~0xffff;
}

// Each lane gets both numbers in bf16, the first in its lower half.
INLINE Floats paired(Floats first, Floats second) {
#if defined(__AVX512BF16__)
    const Ints places = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
    return (Floats)_mm512_permutexvar_epi16((__m512i)places, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
    return (Floats)((as_bf16(first) >> 16 & 0xffff) | as_bf16(second));
#endif
}

// Lanes beyond `count` are read as zero, and are not written.
template <class Vector, class Number>
INLINE Vector read_lanes(const Number* from, Index count) {
    if (Vector whole; count >= LANES) return std::memcpy(&whole, from, sizeof whole), whole;
    Vector some{};
    if (count > 0) std::memcpy(&some, from, count * sizeof(Number));
    return some;
}

template <class Vector, class Number>
INLINE void write_lanes(Number* to, Vector x, Index count) {
    if (count >= LANES) return void(std::memcpy((void*)to, &x, sizeof x));
    if (Vector some = x; count > 0) std::memcpy((void*)to, &some, count * sizeof(Number));
}

INLINE Floats load(const float* from, Index count = LANES) { return read_lanes<Floats>(from, count); }
INLINE Floats load(const Half* from, Index count = LANES) {
    return widened(read_lanes<Halves>(from, count));
}
INLINE void store(float* to, Floats x, Index count = LANES) { write_lanes(to, x, count); }
INLINE void store(Half* to, Floats x, Index count = LANES) { write_lanes(to, narrowed(x), count); }
INLINE void store(Bf16* to, Floats x) {
#if defined(__AVX512BF16__)
    write_lanes(to, (Halves)_mm512_cvtneps_pbh(x), LANES);
#elif defined(__AVX512F__)
    write_lanes(to, (Halves)_mm512_cvtepi32_epi16((__m512i)(as_bf16(x) >> 16)), LANES);
#else
    write_lanes(to, __builtin_convertvector(as_bf16(x) >> 16, Halves), LANES);
#endif
}

// Writes the lowest byte of each lane.
INLINE void store(uint8_t* to, Ints x) {
#if defined(__AVX512F__)
    write_lanes(to, (Bytes)_mm512_cvtepi32_epi8((__m512i)x), LANES);
#elif defined(__AVX2__)
    Ints fours = (Ints)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m256i eight = _mm256_permutevar8x32_epi32((__m256i)fours, _mm256_set1_epi64x(4ll << 32));
    _mm_storel_epi64((__m128i*)to, _mm256_castsi256_si128(eight));
#else
    write_lanes(to, __builtin_convertvector(x, Bytes), LANES);
#endif
}

// The other lanes become zero.
INLINE Floats first_lanes(Floats x, Index count) { return load((const float*)&x, count); }

INLINE bool any(Ints truths) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)truths, (__m512i)truths);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)truths);
#else
    return truths[0] | truths[1] | truths[2] | truths[3];
#endif
}

// Lanes with the bit STEP clear come from `a` and the others from `b`, each from FLIP lanes away.
template <int STEP, int FLIP, int... LANE>
INLINE Floats interleaved(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (LANE ^ FLIP) + (LANE & STEP ? LANES : 0)...);
#else
    return __builtin_shuffle(a, b, Ints{(LANE ^ FLIP) + (LANE & STEP ? LANES : 0)...});
#endif
}
constexpr auto EACH_LANE = std::make_integer_sequence<int, LANES>();

// Every lane gets the result of combining them all.
template <int STEP = LANES / 2, class Combine>
INLINE Floats across(Floats x, Combine combine) {
    x = combine(x, interleaved<0, STEP>(x, x, EACH_LANE));
    if constexpr (STEP > 1) return across<STEP / 2>(x, combine);
    return x;
}
INLINE float total_of(Floats x) { return across(x, [](Floats a, Floats b) { return a + b; })[0]; }
INLINE float largest_of(Floats x) { return across(x, [](auto a, auto b) { return larger(a, b); })[0]; }

// Lane n gets the total of `x[n]`.
template <int STEP = LANES / 2>
INLINE Floats totals_of(const Floats* x) {
    Floats fewer[STEP];
    UNROLLED for (int n = 0; n < STEP; n++) {
        fewer[n] = interleaved<STEP, 0>(x[n], x[n + STEP], EACH_LANE) +
                   interleaved<STEP, STEP>(x[n], x[n + STEP], EACH_LANE);
    }
    if constexpr (STEP > 1) return totals_of<STEP / 2>(fewer);
    return fewer[0];
}

// Exchanges the lanes of `a` that have the bit STEP set with those of `b` that have it clear.
template <int STEP>
INLINE void exchange(Floats& a, Floats& b) {
    Floats crossing = interleaved<0, STEP>(interleaved<STEP, 0>(b, a, EACH_LANE), a, EACH_LANE);
    a = interleaved<STEP, 0>(a, crossing, EACH_LANE), b = interleaved<STEP, 0>(crossing, b, EACH_LANE);
}

template <int STEP = LANES / 2>
INLINE void transpose(Floats (&square)[LANES]) {
    UNROLLED for (int n = 0; n < LANES; n++) {
        if (!(n & STEP)) exchange<STEP>(square[n], square[n + STEP]);
    }
    if constexpr (STEP > 1) transpose<STEP / 2>(square);
}

// Each of the `columns` becomes a row, which zeros fill up to whole vectors.
inline void copy_transposed(const float* from, Index stride, Index rows, Index columns, float* to,
                            Index to_stride) {
    for (Index row = 0; row < rows; row += LANES) {
        for (Index column = 0; column < columns; column += LANES) {
            Floats square[LANES];
            UNROLLED for (int n = 0; n < LANES; n++) {
                square[n] = row + n < rows ? load(from + (row + n) * stride + column, columns - column) : Floats{};
            }
            transpose(square);
            UNROLLED for (int n = 0; n < LANES; n++) {
                if (column + n < columns) store(to + (column + n) * to_stride + row, square[n]);
            }
        }
    }
}

// Adding this leaves the nearest integer in a number's lowest bits.
constexpr float ROUNDER = 0x1.8p23f;
INLINE Ints nearest(Floats x) { return (Ints)(x + ROUNDER) - (Ints)all(ROUNDER); }

// Terms go in pairs, so that half as many steps wait for each other.
template <class... Rest>
INLINE Floats polynomial(Floats x, float constant, float linear, Rest... higher) {
    Floats pair = multiply_add(x, all(linear), all(constant));
    if constexpr (sizeof...(higher) > 1) return multiply_add(polynomial(x, higher...), x * x, pair);
    if constexpr (sizeof...(higher) == 1) return multiply_add(all(higher...), x * x, pair);
    return pair;
}

// For x below 127. What is too small to matter becomes 0, as subnormal numbers slow a processor down.
INLINE Floats power_of_two(Floats x) {
#if defined(__AVX512F__)
    Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    Floats exponent = x + (ROUNDER + 127), rest = x - (exponent - (ROUNDER + 127));
#endif
    // A minimax fit from -1/2 to 1/2, within 1e-7.
    Floats series = polynomial(rest, 1, .693147004f, .240222424f, .0555073358f, .00967151672f, .0013264739f);
#if defined(__AVX512F__)
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, all(-92), _CMP_NLT_UQ), series, x - rest);
#else
    return x < -92 ? Floats{} : series * (Floats)((Ints)exponent << 23);
#endif
}
constexpr float LOG2_E = 1.44269504f;
INLINE Floats exponential(Floats x) { return power_of_two(x * LOG2_E); }

// Adds the products of two pairs of bf16, in each lane.
INLINE Floats add_pair_products(Floats sums, Ints inputs, Ints weights) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, (__m512bh)inputs, (__m512bh)weights);
#else
    sums = multiply_add((Floats)(inputs & ~0xffff), (Floats)(weights & ~0xffff), sums);
    return multiply_add((Floats)(inputs << 16), (Floats)(weights << 16), sums);
#endif
}

// Without VNNI, the sums of byte products pass through 16 bits. Both sides then have only seven,
// so that two vectors' products can be added there.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr int INPUT_LEVELS = 127, WEIGHT_LEVELS = 63, BYTE_VECTORS = 2;
#else
constexpr int INPUT_LEVELS = 255, WEIGHT_LEVELS = 127, BYTE_VECTORS = 1;
#endif

// Adds the products of unsigned bytes with signed ones, in each lane.
INLINE Ints add_byte_products(Ints sums, const Ints (&inputs)[BYTE_VECTORS], const Ints (&weights)[BYTE_VECTORS]) {
#if defined(__AVX512VNNI__)
    // With the intrinsic, GCC copies the sums to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs[0]), "v"(weights[0]));
    return sums;
#elif defined(__AVX512F__)
    __m512i pairs = _mm512_add_epi16(_mm512_maddubs_epi16((__m512i)inputs[0], (__m512i)weights[0]),
                                     _mm512_maddubs_epi16((__m512i)inputs[1], (__m512i)weights[1]));
    return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)inputs[0], (__m256i)weights[0]),
                                     _mm256_maddubs_epi16((__m256i)inputs[1], (__m256i)weights[1]));
    return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
    UNROLLED for (int n = 0; n < 4; n++) {
        sums += (inputs[0] >> n * 8 & 255) * (weights[0] << (24 - n * 8) >> 24);
    }
    return sums;
#endif
}
