// Counter-based random numbers: a value depends only on its key and its 64-bit counter, so neither
// the vector width nor the division of work between threads changes it.
#pragma once

#include "vector.h"

// The constants are SplitMix64's.
INLINE u64 scramble_u64(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

INLINE i64 random_key(i64 seed, i64 stream) {
    u64 golden_ratio = 0x9e3779b97f4a7c15;
    return scramble_u64(scramble_u64(seed + golden_ratio) + (stream + 1) * golden_ratio);
}

// The key and the counter's high half enter at several rounds, each in its own pattern, so that
// no change to one of them can be undone by a change to the counter. The last three
// multipliers are those of Chris Wellons's triple32 hash.
INLINE f32v uniform_from_halves(i64 key, u32v counter_low, u32v counter_high) {
    // Hoisted out of loops. Without it, keys a few bits apart give slightly correlated values.
    u64 scrambled = scramble_u64(key);
    u32 key_low = scrambled, key_high = scrambled >> 32;
    u32v x = (counter_low ^ key_low) * 0x9e3779b1;
    x = ((x ^ x >> 16) + (counter_high + key_high)) * 0xed5ad4bb;
    x = ((x ^ x >> 15) + (counter_high ^ key_low)) * 0xac4c1b51;
    x = (x ^ x >> 16) * 0x31848bab;
    return cast_i32_f32((i32v)(x >> 8)) * 0x1p-24f;
}

INLINE f32v uniform_f32(i64 key, i64 first) {
    i32v start = splat_i32(first), low = start + iota_i32();
    i32v carry = (start & ~low) >> 31;
    return uniform_from_halves(key, (u32v)low, (u32v)(splat_i32(first >> 32) - carry));
}

INLINE f32v uniform_at_f32(i64 key, i64v counters) {
    i32v low = cast_i64_i32(counters), high = cast_i64_i32((i64v)((u64v)counters >> 32));
    return uniform_from_halves(key, (u32v)low, (u32v)high);
}
