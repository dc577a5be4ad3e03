// Plain kernels that make a product's operands and judge its output. They share no code with the templates.
#include "gemm_reference.h"

using i64 = long long;
using u64 = unsigned long long;

enum { F32 = 1, F16, BF16, E4M3, E5M2 };
enum { TILE = 16, SCALE_BLOCK = 128 };

struct Format {
    int bytes, fraction_bits, least_exponent;
};

__device__ Format format_of(int dtype) {
    switch (dtype) {
    case F32: return {4, 23, -126};
    case F16: return {2, 10, -14};
    case BF16: return {2, 7, -126};
    case E4M3: return {1, 3, -6};
    default: return {1, 2, -14};
    }
}

// The distance between the dtype's values around x.
__device__ double spacing(double x, int dtype) {
    const Format format = format_of(dtype);
    return ldexp(1.0, max(ilogb(x), format.least_exponent) - format.fraction_bits);
}

__device__ double rounded(double x, int dtype) {
    return rint(x / spacing(x, dtype)) * spacing(x, dtype);
}

// For values within the dtype's range. A carry out of the fraction lands in the exponent, as it should.
__device__ unsigned encode(double x, int dtype) {
    const Format format = format_of(dtype);
    const unsigned binade = max(ilogb(x), format.least_exponent) - format.least_exponent;
    const unsigned magnitude = (binade << format.fraction_bits) + unsigned(rint(fabs(x) / spacing(x, dtype)));
    return unsigned(x < 0) << (8 * format.bytes - 1) | magnitude;
}

__device__ float decode(unsigned bits, int dtype) {
    if (dtype == F32 || dtype == BF16)
        return __uint_as_float(dtype == F32 ? bits : bits << 16);
    if (dtype == E4M3 && (bits & 0x7f) == 0x7f)
        return __uint_as_float(0x7fc00000);
    const unsigned short half = dtype == F16    ? bits
                                : dtype == E5M2 ? bits << 8
                                                : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return dtype == E4M3 ? value * 256 : value;
}

__device__ void *address(const ref_view &view, const i64 (&at)[3]) {
    const i64 offset = at[0] * view.strides[0] + at[1] * view.strides[1] + at[2] * view.strides[2];
    return static_cast<char *>(view.data) + offset * format_of(view.dtype).bytes;
}

__device__ unsigned bits_at(const ref_view &view, const i64 (&at)[3]) {
    switch (format_of(view.dtype).bytes) {
    case 1: return *static_cast<unsigned char *>(address(view, at));
    case 2: return *static_cast<unsigned short *>(address(view, at));
    default: return *static_cast<unsigned *>(address(view, at));
    }
}

__device__ double value_at(const ref_view &view, const i64 (&at)[3], double absent = 0) {
    return view.data ? decode(bits_at(view, at), view.dtype) : absent;
}

__device__ bool is_poison(const ref_view &view, const i64 (&at)[3]) {
    return bits_at(view, at) == 0x01010101u * REF_POISON >> (32 - 8 * format_of(view.dtype).bytes);
}

template <typename Visit> __device__ void for_each(const ref_view &view, Visit visit) {
    const i64 count = view.shape[0] * view.shape[1] * view.shape[2];
    for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const i64 row = i / view.shape[2];
        const i64 at[3] = {row / view.shape[1], row % view.shape[1], i % view.shape[2]};
        visit(at);
    }
}

__device__ u64 mix(u64 x) {
    x = (x ^ x >> 33) * 0xff51afd7ed558ccd;
    x = (x ^ x >> 33) * 0xc4ceb9fe1a85ec53;
    return x ^ x >> 33;
}

__device__ double random_value(u64 hash, ref_values values) {
    if (values == REF_INTEGERS)
        return int(hash % 7) - 3;
    if (values == REF_POWERS_OF_TWO)
        return ldexp(1.0, int(hash % 3) - 1);
    if (values == REF_SCALES)
        return ldexp(double(1 << 23 | hash >> 41), int(hash % 4) - 25);
    i64 sum = 0;
    for (int i = 0; i < 4; i++, hash = mix(hash))
        sum += i64(int(hash)) + int(hash >> 32);
    const double normal = sum * 0x1.4p-32;
    return values == REF_SAME_SIGN ? fabs(normal) : normal;
}

extern "C" __global__ void fill(const ref_fill job) {
#if __CUDA_ARCH__ >= 900
    if (job.delay_cycles)
        asm volatile("griddepcontrol.launch_dependents;");
#endif
    for (const i64 start = clock64(); clock64() - start < job.delay_cycles;) {
    }
    for_each(job.to, [&](const i64(&at)[3]) {
        u64 hash = job.seed;
        for (int i = 0; i < 3; i++)
            hash = mix(hash + 1 + (job.to.strides[i] ? job.first[i] + at[i] : 0));
        const unsigned bits = encode(random_value(hash, job.values), job.to.dtype);
        switch (format_of(job.to.dtype).bytes) {
        case 1: *static_cast<unsigned char *>(address(job.to, at)) = bits; break;
        case 2: *static_cast<unsigned short *>(address(job.to, at)) = bits; break;
        default: *static_cast<unsigned *>(address(job.to, at)) = bits;
        }
    });
}

__device__ void note(ref_report *report, const ref_view &out, const i64 (&at)[3], double wanted,
                     double tolerance) {
    const u64 index = atomicAdd(&report->wrong, 1);
    if (index < REF_EXAMPLES)
        report->examples[index] = {{at[0], at[1], at[2]}, value_at(out, at), wanted, tolerance};
    atomicAdd(&report->unwritten, is_poison(out, at));
    for (int i = 0; i < 3; i++) {
        atomicMax(&report->end[i], at[i] + 1);
        atomicMax(&report->inverted_start[i], ~unsigned(at[i]));
        if (i > 0)
            atomicOr(&report->residues[i - 1], 1ull << at[i] % 64);
    }
}

extern "C" __global__ void count_touched(const ref_view buffer, ref_report *report) {
    u64 touched = 0;
    for_each(buffer, [&](const i64(&at)[3]) { touched += !is_poison(buffer, at); });
    if (touched)
        atomicAdd(&report->touched, touched);
}

extern "C" __global__ void compare_bits(const ref_view found, const ref_view wanted, ref_report *report) {
    for_each(found, [&](const i64(&at)[3]) {
        if (bits_at(found, at) != bits_at(wanted, at) || is_poison(found, at))
            note(report, found, at, value_at(wanted, at), 0);
    });
}

struct Sums {
    double exact;
    double magnitudes;
    float chain; // of fused multiply-adds, in FP32
};

// Thread (row, column) of a block of TILE by TILE sums its own element. Scales are applied to the operands.
__device__ Sums sum_products(const ref_product &p, i64 batch, i64 first_m, i64 first_n, int row, int column) {
    __shared__ double a[TILE][TILE + 1], b[TILE][TILE + 1];
    const i64 m = first_m + row, n = first_n + row;
    Sums sums = {};
    for (i64 k = column; k - column < p.a.shape[2]; k += TILE) {
        a[row][column] = b[row][column] = 0;
        if (m < p.a.shape[1] && k < p.a.shape[2])
            a[row][column] =
                value_at(p.a, {batch, m, k}) * value_at(p.a_scale, {batch, m, k / SCALE_BLOCK}, 1);
        if (n < p.b.shape[1] && k < p.b.shape[2])
            b[row][column] = value_at(p.b, {batch, n, k}) *
                             value_at(p.b_scale, {batch, int(n) / p.columns_per_scale, k / SCALE_BLOCK}, 1);
        __syncthreads();
        for (int i = 0; i < TILE; i++) {
            sums.exact += a[row][i] * b[column][i];
            sums.magnitudes += fabs(a[row][i] * b[column][i]);
            if (p.a.dtype == F32)
                sums.chain = __fmaf_rn(a[row][i], b[column][i], sums.chain);
        }
        __syncthreads();
    }
    return sums;
}

__device__ void judge(const ref_product &p, const i64 (&at)[3], Sums sums, ref_report *report) {
    const double bias = value_at(p.bias, {0, 0, at[2]});
    const double found = value_at(p.out, at);
    double wanted = sums.exact + bias;
    if (!isfinite(wanted)) {
        if (is_poison(p.out, at) || (isnan(wanted) ? !isnan(found) : found != wanted))
            note(report, p.out, at, wanted, 0);
        return;
    }
    // Adding the bias rounds to FP32, and storing rounds to the output's type.
    const double rounding = (spacing(found, p.out.dtype) + (bias ? spacing(found, F32) : 0)) / 2;
    const double tolerance = p.c ? p.c * sums.magnitudes + rounding : 0;
    if (!p.c)
        wanted = rounded(float(wanted), p.out.dtype);
    if (!isfinite(found) || fabs(found - wanted) > tolerance)
        note(report, p.out, at, wanted, tolerance);
    else if (p.a.dtype == F32 && found != __fadd_rn(sums.chain, bias))
        note(report, p.out, at, __fadd_rn(sums.chain, bias), 0);

    const float c = (fabs(found - wanted) - rounding) / sums.magnitudes;
    if (c > report->largest_c)
        atomicMax(reinterpret_cast<int *>(&report->largest_c), __float_as_int(c));
}

extern "C" __global__ void check_product(const ref_product p, ref_report *report) {
    const i64 tiles_m = (p.out.shape[1] + TILE - 1) / TILE, tiles_n = (p.out.shape[2] + TILE - 1) / TILE;
    const int row = threadIdx.x / TILE, column = threadIdx.x % TILE;
    for (i64 tile = blockIdx.x; tile < p.out.shape[0] * tiles_m * tiles_n; tile += gridDim.x) {
        const i64 batch = tile / tiles_n / tiles_m;
        const i64 first_m = tile / tiles_n % tiles_m * TILE, first_n = tile % tiles_n * TILE;
        const Sums sums = sum_products(p, batch, first_m, first_n, row, column);
        if (first_m + row < p.out.shape[1] && first_n + column < p.out.shape[2])
            judge(p, {batch, first_m + row, first_n + column}, sums, report);
    }
}
