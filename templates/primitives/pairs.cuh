// Arithmetic on two F16 or BF16 elements in one word.
#pragma once

// Two sums, each rounded to nearest. FP32 is wide enough that rounding to it first changes no bit.
template <int DTYPE> KM_DEVICE u32 add_pair(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
    u32 sums;
    if constexpr (DTYPE == F16)
        asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
    else // a * 1 + b, since sm_80 has no BF16 add
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sums) : "r"(a), "r"(0x3f803f80), "r"(b));
    return sums;
#else
    return narrow_pair<DTYPE>(add_rn(widen<DTYPE>(u16(a)), widen<DTYPE>(u16(b))),
                              add_rn(widen<DTYPE>(u16(a >> 16)), widen<DTYPE>(u16(b >> 16))));
#endif
}
