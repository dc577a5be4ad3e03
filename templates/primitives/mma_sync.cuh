// NVIDIA's warp-wide matrix instructions, from sm_80 on.
#pragma once

// Loads COUNT matrices of 8 by 8 halfwords. Lane 8i + r gives the address of row r of matrix i. Lane 4r + c
// gets halfwords 2c and 2c + 1 of row r of each matrix, or of its transpose.
template <int COUNT, bool TRANSPOSE> KM_DEVICE void load_matrices(u32 *words, const u8 *row) {
    const u32 shared = u32(__cvta_generic_to_shared(row));
#define KM_LDMATRIX_2(form)                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" form ".shared.b16 {%0, %1}, [%2];"                          \
                 : "=r"(words[0]), "=r"(words[1])                                                            \
                 : "r"(shared)                                                                               \
                 : "memory")
#define KM_LDMATRIX_4(form)                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"                  \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])                            \
                 : "r"(shared)                                                                               \
                 : "memory")
    if constexpr (COUNT == 2 && TRANSPOSE)
        KM_LDMATRIX_2(".trans");
    else if constexpr (COUNT == 2)
        KM_LDMATRIX_2("");
    else if constexpr (TRANSPOSE)
        KM_LDMATRIX_4(".trans");
    else
        KM_LDMATRIX_4("");
}

// sums[16][8] += x[16][K] * y[8][K], where K fills 32 bytes. Lane 4r + c holds bytes 4c to 4c + 3 of row r in
// x[0] and y[0], the same of row r + 8 in x[1], and what lies 16 bytes further along K in x[2], x[3] and
// y[1]. Its sums are [r][2c], [r][2c + 1], [r + 8][2c] and [r + 8][2c + 1].
template <int X_DTYPE, int Y_DTYPE> KM_DEVICE void mma_sync(float *sums, const u32 *x, const u32 *y) {
#define KM_MMA(shape, types)                                                                                 \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." types                                             \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
                 : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]))
    static_assert(sizeof(element<X_DTYPE>) == 2 || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204,
                  "FP8 on this architecture needs NVRTC 12.4 or later");
    if constexpr (X_DTYPE == BF16)
        KM_MMA("m16n8k16", "bf16.bf16");
    else if constexpr (X_DTYPE == F16)
        KM_MMA("m16n8k16", "f16.f16");
    else if constexpr (X_DTYPE == E4M3 && Y_DTYPE == E4M3)
        KM_MMA("m16n8k32", "e4m3.e4m3");
    else if constexpr (X_DTYPE == E4M3)
        KM_MMA("m16n8k32", "e4m3.e5m2");
    else if constexpr (Y_DTYPE == E4M3)
        KM_MMA("m16n8k32", "e5m2.e4m3");
    else
        KM_MMA("m16n8k32", "e5m2.e5m2");
}
