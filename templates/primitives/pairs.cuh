// Arithmetic on two F16 or BF16 elements in one word.
#pragma once

// Two sums, each rounded to nearest. FP32 is wide enough that rounding to it first changes no bit.
template <int DTYPE> KM_DEVICE u32 add_pair(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
    u32 sums;
    if constexpr (DTYPE == F16)
        asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
    else if constexpr (KM_ARCH >= 90)
        asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
    else // a * 1 + b, since sm_80 has no BF16 add
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sums) : "r"(a), "r"(0x3f803f80), "r"(b));
    return sums;
#else
    return narrow_pair<DTYPE>(add_rn(widen<DTYPE>(u16(a)), widen<DTYPE>(u16(b))),
                              add_rn(widen<DTYPE>(u16(a >> 16)), widen<DTYPE>(u16(b >> 16))));
#endif
}

// Two products, each rounded to nearest.
template <int DTYPE> KM_DEVICE u32 mul_pair(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
    u32 products;
    if constexpr (DTYPE == F16)
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(products) : "r"(a), "r"(b));
    else if constexpr (KM_ARCH >= 90)
        asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(products) : "r"(a), "r"(b));
    else // a * b + -0
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(products) : "r"(a), "r"(b), "r"(0x80008000));
    return products;
#else
    return narrow_pair<DTYPE>(mul_rn(widen<DTYPE>(u16(a)), widen<DTYPE>(u16(b))),
                              mul_rn(widen<DTYPE>(u16(a >> 16)), widen<DTYPE>(u16(b >> 16))));
#endif
}

// The word with this element in both halves. NVIDIA's arithmetic on pairs reads one so for free.
KM_DEVICE u32 twice(u16 bits) {
#ifdef __CUDA_ARCH__
    u32 pair;
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
    return pair;
#else
    return bits * 0x00010001u;
#endif
}

// The same for the lower or the upper element of a pair.
KM_DEVICE u32 half_twice(u32 pair, bool upper) {
    u16 low = u16(pair), high = u16(pair >> 16);
#ifdef __CUDA_ARCH__
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
#endif
    return twice(upper ? high : low);
}

// The pair whose elements have these two low bytes, and this high one.
KM_DEVICE u32 pair_of_bytes(u16 low, u8 high) {
#ifdef __CUDA_ARCH__
    return __byte_perm(low, high, 0x4140);
#else
    return (low & 0xffu) | u32(low >> 8) << 16 | high * 0x01000100u;
#endif
}

// (bits & mask) | others. With two constants, NVIDIA's compiler would make two instructions of it.
KM_DEVICE u32 and_or(u32 bits, u32 mask, u32 others) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
    return bits;
#else
    return (bits & mask) | others;
#endif
}

// The bits of `inside` where the mask is set, and those of `outside` elsewhere. Likewise one instruction.
KM_DEVICE u32 select_bits(u32 mask, u32 inside, u32 outside) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(inside) : "r"(mask), "r"(outside));
    return inside;
#else
    return (inside & mask) | (outside & ~mask);
#endif
}
