// The main loop for a packed 4-bit b. Each thread expands its own share of P into registers, from which wgmma
// reads it. The instructions and their order are those of the 16-bit loop, and so are the bits.
#pragma once

#include "gemm/hopper/main_loop/consumer.cuh"

constexpr int STEPS = 4 * K_BLOCKS; // wgmma in a stage, for each set of rows

// A thread's codes and scales in one K block, for each of its rows.
struct BlockOfCodes {
    static constexpr int ROWS = HALF_ROWS ? 1 : 2;
    static constexpr int STEPS_PER_SCALE = B_GROUP == 16 ? 1 : B_GROUP == 32 ? 2 : B_GROUP ? 4 : 1;
    BTile::Row::Words words[MMAS][ROWS];
    Codes::Scale scales[MMAS][ROWS][4 / STEPS_PER_SCALE];

    KM_METHOD BlockOfCodes(const u8 *tile, Place place, int block, int k_left) {
#pragma unroll
        for (int i = 0; i < MMAS * ROWS; i++) {
            // A constant distance from the first row costs no instruction.
            const int half = HALF_ROWS ? place.lane / 16 : ALTERNATING ? i % ROWS : 0;
            const BTile::Row row = BTile::Row(tile, place.p_row(0, half)) +
                                   (i / ROWS * CONSUMERS * 64 + (ALTERNATING ? 0 : i % ROWS * 8));
            words[i / ROWS][i % ROWS] = row.words(place.lane % 4, block);
#pragma unroll
            for (int step = 0; step < 4; step += STEPS_PER_SCALE)
                scales[i / ROWS][i % ROWS][step / STEPS_PER_SCALE] = row.scale(block, step * 16, k_left);
        }
    }

    // The operand of one wgmma. With HALF_ROWS, the results of a thread's second row are dropped, so that row
    // may hold anything: registers that are never set cost no instruction.
    KM_METHOD void expand(int mma, int step, u32 (&operand)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int row = i % ROWS, pair = step % 2 * 2 + i / 2;
            const u32 word = words[mma][row].word[step / 2];
            if (HALF_ROWS && i % 2)
                asm volatile("" : "=r"(operand[i]));
            else
                operand[i] = Codes::expand(word, pair, scales[mma][row][step / STEPS_PER_SCALE]);
        }
    }
};

// Queues the step-th wgmma of a stage, on the first WIDTH rows of Q.
template <int WIDTH>
KM_DEVICE void multiply_step(float (&sums)[SUMS], const u32 (&operand)[4], const Descriptors &operands,
                             int step) {
    Wgmma<WIDTH, B::DTYPE, A::DTYPE>::multiply(reinterpret_cast<float(&)[WIDTH / 2]>(sums), operand,
                                               operands.q(step), true);
}

#if RELAY
#include "gemm/hopper/main_loop/relay.cuh"
#else

// A batch of this many steps is expanded while the tensor cores work on the batch before it.
constexpr int BATCH = 2;

template <int WIDTH, typename OnStep>
KM_DEVICE void multiply_rows(const km_gemm_params &p, Place place, Stage &stage, Sums &sums, OnStep on_step) {
    Stage previous;
#pragma unroll 1
    for (int step = 0; step < stages_of_k(p); step++, stage.advance(p)) {
        const Descriptors operands(p, stage, place);
        const u8 *codes = shared_memory() + stage.offset(p);
        const int k_left = size_k(p) - step * TILE_K;
        stage.wait_until_full();
        BlockOfCodes block(codes, place, 0, k_left), next = block;
#pragma unroll
        for (int first = 0; first < STEPS; first += BATCH) {
            u32 expanded[BATCH][MMAS][4];
#pragma unroll
            for (int i = first; i < first + BATCH; i++) {
                if (i % 4 == 0) {
                    block = next;
                    if (i + 4 < STEPS) // a block ahead, which hides the latency of shared memory
                        next = BlockOfCodes(codes, place, i / 4 + 1, k_left);
                }
#pragma unroll
                for (int mma = 0; mma < MMAS; mma++)
                    block.expand(mma, i % 4, expanded[i - first][mma]);
            }
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < BATCH * MMAS; i++)
                multiply_step<WIDTH>(sums[i % MMAS], expanded[i / MMAS][i % MMAS], operands,
                                     first + i / MMAS);
            wgmma_commit();
            wgmma_wait<1>();
            if (first == 0 && step > 0)
                release(previous, place);
        }
        previous = stage;
        on_step(step);
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous, place);
}

// A group's tile takes the narrowest wgmma that covers its rows, of up to three that are WIDTH_STEP apart.
// Each adds to the time to compile.
template <int WIDTH = TILE_Q, typename OnStep>
KM_DEVICE void multiply(const km_gemm_params &p, const Tile &tile, Place place, Stage &stage, Sums &sums,
                        OnStep on_step) {
    if constexpr (WIDTH == TILE_Q) {
        clear(sums);
        pin(sums);
    }
    if constexpr (WIDTH > WIDTH_STEP && WIDTH + 2 * WIDTH_STEP > TILE_Q) {
        if (live_rows(p, tile) <= WIDTH - WIDTH_STEP)
            return multiply<WIDTH - WIDTH_STEP>(p, tile, place, stage, sums, on_step);
    }
    multiply_rows<WIDTH>(p, place, stage, sums, on_step);
}

#endif
