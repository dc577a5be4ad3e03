// Stands in for the template of the same name.
#pragma once

template <int COUNT, bool TRANSPOSE> KM_DEVICE void load_matrices(u32 *words, const u8 *row) {
    const Packet packet = *reinterpret_cast<const Packet *>(row);
    km_ldmatrix(words, &packet, COUNT, TRANSPOSE);
}

template <int X_DTYPE, int Y_DTYPE> KM_DEVICE void mma_sync(float *sums, const u32 *x, const u32 *y) {
    km_mma_sync(sums, x, X_DTYPE, y, Y_DTYPE);
}
