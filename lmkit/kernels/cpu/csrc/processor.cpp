// Which builds this processor can run. Only the portable build is asked.
#include "vectors.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// How many of AVX2, AVX-512 and VNNI it has, counted in that order.
EXPORT Index extensions() {
#if defined(__x86_64__)
    unsigned a, b, features, d;
    bool has_f16c = __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;
    if (!(has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return 0;
    if (!(__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512vl"))) {
        return 1;
    }
    return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
    return 0;
#endif
}
