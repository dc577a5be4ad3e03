// The epilogue of a plain product.
#pragma once

constexpr int BRANCHES = 1;

KM_DEVICE float output(const km_gemm_params &, Coordinates, const Sum (&sums)[BRANCHES]) {
    return finish(sums[0].value, sums[0].scale, sums[0].bias);
}
