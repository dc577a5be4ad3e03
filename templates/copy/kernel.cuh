// Copies a tensor from any strides to any others, with zeros where the output is the larger. A tile passes
// through shared memory, so that adjacent threads both read and write adjacent elements.
#include "copy/params.h"

KM_CONSTANT(IN_DTYPE); // any with elements of the tensor's size

using Element = element<IN_DTYPE>;
constexpr u32 PER_THREAD = KM_COPY_TILE / KM_COPY_THREADS;

// A thread's elements of a tile in one of the tensors. Adjacent threads are adjacent along dimension FAST,
// and a thread's own elements are evenly spaced along the other.
template <int FAST> struct Walk {
    static constexpr int SLOW = 1 - FAST;
    Element *first;
    i64 step;
    u32 count;           // of the elements that lie inside the tensor
    u32 slot, slot_step; // in shared memory, where an odd pitch spreads a column over the banks

    KM_METHOD Walk(const km_copy_params &p, const km_copy_view &view, const u32 (&corner)[4]) {
        const u32 shift = p.tile_shifts[FAST], lines = KM_COPY_THREADS >> shift;
        const u32 along = threadIdx.x % (1u << shift), line = threadIdx.x >> shift;
        const u32 pitches[] = {1, (1u << p.tile_shifts[0]) + p.transposes};
        const u32 fast = corner[FAST] + along, slow = corner[SLOW] + line;
        slot = along * pitches[FAST] + line * pitches[SLOW];
        slot_step = lines * pitches[SLOW];
        first = static_cast<Element *>(view.data) + fast * view.strides[FAST] + slow * view.strides[SLOW] +
                corner[2] * view.strides[2] + corner[3] * view.strides[3];
        step = lines * view.strides[SLOW];
        const bool inside = fast < view.sizes[FAST] && slow < view.sizes[SLOW] && corner[2] < view.sizes[2] &&
                            corner[3] < view.sizes[3];
        count = inside ? ((view.sizes[SLOW] - slow - 1) >> count_bits(lines - 1)) + 1 : 0;
    }
};

KM_DEVICE u32 *slots() {
    return reinterpret_cast<u32 *>(shared_memory());
}

template <int FAST> KM_DEVICE void write_tile(const Walk<FAST> &to) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++)
        if (i < to.count)
            to.first[i * to.step] = Element(slots()[to.slot + i * to.slot_step]);
}

KM_KERNEL(KM_COPY_THREADS, 4) kmint_copy_kernel(KM_PARAMS(km_copy_params) p) {
    u32 corner[4] = {blockIdx.y * gridDim.x + blockIdx.x};
    if (corner[0] >= p.tiles)
        return;
#pragma unroll
    for (int i = 0; i < 3; i++)
        corner[i + 1] = divide(corner[i], p.tiles_along[i]);
    corner[0] <<= p.tile_shifts[0];
    corner[1] <<= p.tile_shifts[1];

    const Walk<0> from(p, p.input, corner);
    wait_for_previous_kernel();
    release_next_kernel();
    Element values[PER_THREAD];
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++)
        values[i] = i < from.count ? from.first[i * from.step] : Element(0);
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++)
        slots()[from.slot + i * from.slot_step] = values[i];
    sync_block();
    if (p.transposes)
        write_tile(Walk<1>(p, p.out, corner));
    else
        write_tile(Walk<0>(p, p.out, corner));
}
