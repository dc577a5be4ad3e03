// BF16, FP16 and FP8 GEMM on NVIDIA's mma.sync. The instruction's 16-row operand is b, so that a decode
// step's few rows of a waste at most 7 of 8 columns.
#include "gemm/portable/kernel.cuh"
#include "primitives/mma_sync.cuh"

// An operand's fragments are matrices of 8 rows by one packet of K, each a word per lane, and are read COUNT
// at a time. Those of b run down the rows first, and those of a along K.
template <typename Shared, int COUNT, bool DOWN_FIRST> struct Matrices {
    // ldmatrix transposes nothing smaller than a halfword.
    static constexpr bool GATHERED = FP8 && !Shared::K_MAJOR;

    KM_DEVICE int row_of(int matrix) {
        return (DOWN_FIRST ? matrix % 2 : matrix / 2) * 8;
    }

    KM_DEVICE int k_of(int matrix) {
        return (DOWN_FIRST ? matrix / 2 : matrix % 2) * PER_PACKET;
    }

    KM_DEVICE u32 offset_of(int first, int lane) {
        if (GATHERED)
            return Shared::offset_of(first + lane / 4, lane % 4 * PER_WORD);
        const int matrix = lane / 8 % COUNT;
        return Shared::offset_of(first + row_of(matrix) + (Shared::K_MAJOR ? lane % 8 : 0),
                                 k_of(matrix) + (Shared::K_MAJOR ? 0 : lane % 8));
    }

    template <int ROWS> KM_DEVICE void read(u32 *words, u32 offset, int k) {
#pragma unroll
        for (int row = 0; row < ROWS; row += 4 * COUNT, words += COUNT) {
            if constexpr (GATHERED) {
#pragma unroll
                for (int i = 0; i < COUNT; i++)
                    Shared::template read<1>(words + i, offset, row + row_of(i), k + k_of(i));
            } else {
                load_matrices<COUNT, !Shared::K_MAJOR>(words, Shared::beyond(offset, row, k));
            }
        }
    }
};

struct MmaSync {
    using A = Matrices<ATile, WARP_M % 16 ? 2 : 4, false>;
    static constexpr int N = 16, M = 8, K = 2 * PER_PACKET;
    static constexpr int SUMS = 4, B_WORDS = 4, A_WORDS = 2;
    static constexpr bool WIDENS = FP8 && KM_ARCH < 89;
    static constexpr int GAIN = WIDENS ? (A_DTYPE == E4M3 ? 256 : 1) * (B_DTYPE == E4M3 ? 256 : 1) : 1;

    KM_DEVICE int sum_n(int lane, int i) {
        return lane / 4 + i / 2 * 8;
    }

    KM_DEVICE int sum_m(int lane, int i) {
        return lane % 4 * 2 + i % 2;
    }

#if B_FORMAT
    KM_DEVICE void expand_b(u32 *words, u32 tile, int first, u32 lane, int k, int k_left) {
#pragma unroll
        for (int i = 0; i < B_WORDS; i++)
            words[i] = expanded_pair(tile, first + i % 2 * 8 + lane / 4, k, i / 2, lane % 4, k_left);
    }
#else
    using B = Matrices<BTile, 4, true>;

    KM_DEVICE u32 b_offset(int first, int lane) {
        return B::offset_of(first, lane);
    }
#endif

    KM_DEVICE u32 a_offset(int first, int lane) {
        return A::offset_of(first, lane);
    }

    // Bytes 1 and 3 of a word as two F16, exactly. E4M3 keeps its exponent field, so it comes out 2^8 too
    // small.
    template <int DTYPE> KM_DEVICE u32 widen_odd_bytes(u32 word) {
        if (DTYPE == E5M2)
            return word & 0xff00ff00;
        const u32 magnitudes = word >> 1 & 0x3f803f80;
        const u32 nans = (magnitudes + 0x00800080) & 0x40004000;
        return (word & 0x80008000) | magnitudes | nans;
    }

    KM_DEVICE void multiply(float *sums, const u32 *b, const u32 *a) {
        if constexpr (WIDENS) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const u32 upper = b[2 * half], lower = b[2 * half + 1];
                const u32 x[] = {widen_odd_bytes<B_DTYPE>(upper << 8), widen_odd_bytes<B_DTYPE>(lower << 8),
                                 widen_odd_bytes<B_DTYPE>(upper), widen_odd_bytes<B_DTYPE>(lower)};
                const u32 y[] = {widen_odd_bytes<A_DTYPE>(a[half] << 8), widen_odd_bytes<A_DTYPE>(a[half])};
                mma_sync<F16, F16>(sums, x, y);
            }
        } else {
            mma_sync<B_DTYPE, A_DTYPE>(sums, b, a);
        }
    }
};

KM_KERNEL(THREADS, 1) gemm_mma_sync(KM_PARAMS(km_gemm_params) p) {
    compute_tile<MmaSync>(p);
}
