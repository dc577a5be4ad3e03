/* A block's threads as fibers. They are made once with ucontext, and switched with the compiler's own jumps,
 * which need no system call. */
#include "machine.h"

#include <assert.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, WIDEST_WARP = 64, STACK_BYTES = 256 << 10, MOST_COPIES = 256, COPY_BYTES = 16 };

typedef enum state { RUNNABLE, AT_WARP_STEP, AT_BARRIER, RETURNED } state;

typedef struct copy {
    void *to;
    unsigned char bytes[COPY_BYTES];
    int group;
} copy;

typedef struct fiber {
    _Alignas(16) char stack[STACK_BYTES];
    void *jump[5];
    void *operands;
    void (*combine)(void *const *lanes, int count);
    copy copies[MOST_COPIES];
    unsigned copies_started, copies_landed;
    int groups;
    state state;
    bool made, vote;
} fiber;

km_index km_thread_index, km_block_index, km_grid_size;
unsigned char (*km_block_memory)[];

static fiber fibers[MOST_THREADS];
static const km_emulated_block *running;
static void *scheduler[5];
static uint32_t votes;

static fiber *self(void) {
    return &fibers[km_thread_index.x];
}

/* The builtins require that the jump be in another function than its target. */
__attribute__((noinline)) static void jump_to(void **target) {
    __builtin_longjmp(target, 1);
}

__attribute__((noinline)) static void suspend(state until) {
    self()->state = until;
    if (!__builtin_setjmp(self()->jump))
        jump_to(scheduler);
}

static void serve_blocks(void) {
    for (;;) {
        running->kernel(running->params);
        suspend(RETURNED);
    }
}

__attribute__((noinline)) static void resume(int thread) {
    km_thread_index.x = (uint32_t)thread;
    if (__builtin_setjmp(scheduler))
        return;
    if (self()->made)
        jump_to(self()->jump);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = self()->stack, .ss_size = STACK_BYTES};
    makecontext(&context, serve_blocks, 0);
    self()->made = true;
    setcontext(&context);
}

/* Returns when every lane is at a barrier or has returned; false if only some are. */
static bool run_warp(int first) {
    const int count = running->warp;
    fiber *lanes = &fibers[first];
    for (;;) {
        void *operands[WIDEST_WARP];
        int stepping = 0;
        for (int i = 0; i < count; i++) {
            const int lane = running->reversed ? count - 1 - i : i;
            if (lanes[lane].state == RUNNABLE)
                resume(first + lane);
            operands[lane] = lanes[lane].operands;
            stepping += lanes[lane].state == AT_WARP_STEP;
        }
        if (stepping < count)
            return stepping == 0;
        for (int lane = 0; lane < count; lane++) {
            if (lanes[lane].combine != lanes[0].combine)
                return false;
            lanes[lane].state = RUNNABLE;
        }
        if (lanes[0].combine)
            lanes[0].combine(operands, count);
    }
}

bool km_run_block(const km_emulated_block *block) {
    assert(block->threads <= MOST_THREADS && block->threads % block->warp == 0);
    running = block;
    for (fiber *thread = fibers; thread < fibers + block->threads; thread++) {
        thread->made &= thread->state == RETURNED; /* a deadlock leaves fibers in the middle of a kernel */
        thread->state = RUNNABLE;
        thread->copies_landed = thread->copies_started;
    }
    for (int waiting = block->threads; waiting > 0;) {
        for (int first = 0; first < block->threads; first += block->warp)
            if (!run_warp(block->reversed ? block->threads - block->warp - first : first))
                return false;
        waiting = 0;
        votes = 0;
        for (fiber *thread = fibers; thread < fibers + block->threads; thread++) {
            if (thread->state != AT_BARRIER)
                continue;
            thread->state = RUNNABLE;
            votes += thread->vote;
            waiting++;
        }
    }
    return true;
}

uint32_t km_block_barrier(bool vote) {
    self()->vote = vote;
    suspend(AT_BARRIER);
    return votes;
}

void km_warp_step(void *operands, void (*combine)(void *const *lanes, int count)) {
    self()->operands = operands;
    self()->combine = combine;
    suspend(AT_WARP_STEP);
}

void km_copy_start(void *to, const void *bytes) {
    fiber *thread = self();
    assert(thread->copies_started - thread->copies_landed < MOST_COPIES);
    copy *started = &thread->copies[thread->copies_started++ % MOST_COPIES];
    started->to = to;
    started->group = thread->groups;
    memcpy(started->bytes, bytes, COPY_BYTES);
    memset(to, 0xff, COPY_BYTES);
}

void km_copy_group(void) {
    self()->groups++;
}

void km_copy_wait(int pending_groups) {
    for (fiber *thread = self(); thread->copies_landed != thread->copies_started; thread->copies_landed++) {
        const copy *oldest = &thread->copies[thread->copies_landed % MOST_COPIES];
        if (oldest->group >= thread->groups - pending_groups)
            return;
        memcpy(oldest->to, oldest->bytes, COPY_BYTES);
    }
}
