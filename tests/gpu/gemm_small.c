/* Products small enough for compute-sanitizer's memcheck and racecheck, with a tail in every dimension. */
#include "base/util.h"
#include "gemm_rig.h"

Test(gemm_small, every_kind_of_kernel) {
    const dtypes types[] = {{KMINT_BF16, .bias = KMINT_BF16},
                            {KMINT_F32, .bias = KMINT_F32},
                            {KMINT_E4M3, .out = KMINT_F32, .scaling = PER_ROW_AND_COLUMN},
                            {KMINT_E4M3, .scaling = PER_BLOCK}};
    const product shapes[] = {
        {5, 200, 2064, .batch = 2},
        {1100, 2200, 144, .batch = 0},
        {70, 136, 400, .a_layout = TRANSPOSED | PADDED, .b_layout = TRANSPOSED | PADDED},
        {70, 75, 333, .out_layout = OFFSET},
        {71, 75, 777, .a_layout = TRANSPOSED | OFFSET, .b_layout = SPREAD},
    };
    rig_start();
    for (size_t i = 0; i < KM_COUNT(types) * KM_COUNT(shapes); i++) {
        product wanted = shapes[i % KM_COUNT(shapes)];
        wanted.types = types[i / KM_COUNT(shapes)];
        expect_accurate(wanted);
    }
    /* Two waves of large tiles, so that subtiles are held from one tile into the next. */
    expect_accurate((product){1500, 4104, 144, .batch = 0});
}
