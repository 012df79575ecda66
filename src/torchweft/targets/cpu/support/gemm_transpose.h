// Transposes a square of vectors in registers.
#pragma once

#include "gemm_base.h"

#define LANES_2(i, f, ...) f((i), __VA_ARGS__), f((i + 1), __VA_ARGS__)
#define LANES_4(i, ...) LANES_2(i, __VA_ARGS__), LANES_2(i + 2, __VA_ARGS__)
#define LANES_8(i, ...) LANES_4(i, __VA_ARGS__), LANES_4(i + 4, __VA_ARGS__)
#define LANES_16(i, ...) LANES_8(i, __VA_ARGS__), LANES_8(i + 8, __VA_ARGS__)
#if LANES == 2
#define EACH_LANE LANES_2
#elif LANES == 4
#define EACH_LANE LANES_4
#elif LANES == 8
#define EACH_LANE LANES_8
#else
#define EACH_LANE LANES_16
#endif

// Within each `group` lanes, interleaves a half of x with that half of y, `unit` lanes at a time.
#define ZIP(x, y, half, unit, group) SHUFFLE(x, y, EACH_LANE(0, ZIP_LANE, half, unit, group))
#define ZIP_LANE(i, half, unit, group)                             \
    (i / unit % 2 * LANES + i / group * group + half * group / 2 + \
     i % group / (2 * unit) * unit + i % unit)

// Zipping log2(n) times transposes n x n units.
#define TRANSPOSE_UNITS(v, unit, group)                                                       \
    UNROLLED for (int round = 1; round < group / unit; round *= 2) {                          \
        Vector zipped[LANES];                                                                 \
        UNROLLED for (int i = 0; i < LANES; i++) {                                            \
            int source = ZIP_LANE(i, 0, unit, group) % LANES;                                 \
            Vector x = v[source], y = v[source + group / 2];                                  \
            zipped[i] = i / unit % 2 ? ZIP(x, y, 1, unit, group) : ZIP(x, y, 0, unit, group); \
        }                                                                                     \
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = zipped[i];                            \
    }

// In two steps because shuffles are cheapest when they stay within 128 bits or move them whole.
INLINED void transpose(Vector v[LANES]) {
    enum { NARROW = 16 / REAL_BYTES };
    TRANSPOSE_UNITS(v, 1, NARROW)
    TRANSPOSE_UNITS(v, NARROW, LANES)
}
