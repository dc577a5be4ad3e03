// BF16, FP16 and FP8 GEMM on AMD's MFMA.
//
// A lane reads a whole packet, and feeds one half of it to each of two instructions. That fixes the order
// within every 64 bytes of K, which is the same in all kernels of this family.
#include "gemm/portable/kernel.cuh"
#include "primitives/fp8.cuh"
#include "primitives/mfma.cuh"

// How lanes read fragments of FRAGMENT_ROWS where each takes one packet of one row.
template <typename Shared, int FRAGMENT_ROWS> struct PacketReader {
    template <int ROWS> KM_DEVICE void read(u32 *words, u32 offset, int k) {
#pragma unroll
        for (int i = 0; i < ROWS / FRAGMENT_ROWS; i++)
            Shared::template read<4>(words + 4 * i, offset, i * FRAGMENT_ROWS, k);
    }
};

struct Mfma {
    static constexpr int N = 16, M = 16, K = 4 * PER_PACKET;
    static constexpr int SUMS = 4, B_WORDS = 4, A_WORDS = 4, GAIN = 1;
    using A = PacketReader<ATile, M>;
    static constexpr bool IS_FNUZ = A_DTYPE == E4M3FNUZ || A_DTYPE == E5M2FNUZ;
    static constexpr bool WIDENS = FP8 && KM_ARCH != (IS_FNUZ ? 0x942 : 0x950);

    KM_DEVICE int sum_n(int lane, int i) {
        return lane / 16 * 4 + i;
    }

    KM_DEVICE int sum_m(int lane, int) {
        return lane % 16;
    }

#if B_FORMAT
    KM_DEVICE void expand_b(u32 *words, u32 tile, int first, u32 lane, int k, int k_left) {
#pragma unroll
        for (int i = 0; i < B_WORDS; i++)
            words[i] = expanded_pair(tile, first + lane % 16, k, lane / 16, i, k_left);
    }
#else
    using B = PacketReader<BTile, N>;

    KM_DEVICE u32 b_offset(int first, int lane) {
        return BTile::offset_of(first + lane % 16, lane / 16 * PER_PACKET);
    }
#endif

    KM_DEVICE u32 a_offset(int first, int lane) {
        return ATile::offset_of(first + lane % 16, lane / 16 * PER_PACKET);
    }

    // A word of FP8 as four BF16, exactly. F16 would not do: gfx90a's MFMA flushes its subnormals to zero.
    template <int DTYPE> KM_DEVICE u64 widen_word(u32 word) {
        u64 widened = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            widened |= u64(float_bits(fp8_value<DTYPE>(word >> 8 * i & 0xff)) >> 16) << 16 * i;
        return widened;
    }

    KM_DEVICE void multiply(float *sums, const u32 *b, const u32 *a) {
#pragma unroll
        for (int i = 0; i < 4; i += WIDENS ? 1 : 2) {
            if constexpr (WIDENS)
                mfma<BF16, BF16>(sums, widen_word<B_DTYPE>(b[i]), widen_word<A_DTYPE>(a[i]));
            else
                mfma<B_DTYPE, A_DTYPE>(sums, b[i] | u64(b[i + 1]) << 32, a[i] | u64(a[i + 1]) << 32);
        }
    }
};

KM_KERNEL(THREADS, 1) gemm_mfma(KM_PARAMS(km_gemm_params) p) {
    compute_tile<Mfma>(p);
}
