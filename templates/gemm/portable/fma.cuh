// True FP32 GEMM, for every architecture: each output is one chain of fused multiply-adds in order of K.
#include "gemm/portable/kernel.cuh"

// A lane holds one sum of the fragment, and one packet of each of the two rows that meet in it.
struct Fma {
    static constexpr int N = 8, M = KM_WARP / N, K = PER_PACKET;
    static constexpr int SUMS = 1, B_WORDS = 4, A_WORDS = 4, GAIN = 1;
    using B = PacketReader<BTile, N>;
    using A = PacketReader<ATile, M>;

    KM_DEVICE int sum_n(int lane, int) {
        return lane % N;
    }

    KM_DEVICE int sum_m(int lane, int) {
        return lane / N;
    }

    KM_DEVICE u32 b_offset(int first, int lane) {
        return BTile::offset_of(first + sum_n(lane, 0), 0);
    }

    KM_DEVICE u32 a_offset(int first, int lane) {
        return ATile::offset_of(first + sum_m(lane, 0), 0);
    }

    KM_DEVICE void multiply(float *sum, const u32 *b, const u32 *a) {
#pragma unroll
        for (int k = 0; k < K; k++)
            *sum = add_product(*sum, bits_float(a[k]), bits_float(b[k]));
    }
};

KM_KERNEL(THREADS, 1) gemm_fma(KM_PARAMS(km_gemm_params) p) {
    compute_tile<Fma>(p);
}
