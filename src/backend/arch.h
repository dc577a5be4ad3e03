/* The GPU architectures that kmint targets. Recipes see these facts and nothing about the actual card.
 *
 * For tests only: with KMINT_TEST_PORTABLE=1 in the environment, every function here gives an sm_90a without
 * wgmma or clusters, so that Hopper runs the kernels of the other NVIDIA generations. */
#pragma once

#include <kmint.h>
#include <stdbool.h>

typedef enum km_vendor { KM_NVIDIA, KM_AMD } km_vendor;

/* The family of matrix instructions that GEMM uses. */
typedef enum km_matrix_unit { KM_WGMMA, KM_MMA_SYNC, KM_MFMA } km_matrix_unit;

typedef struct km_arch {
    const char *name; /* as the compiler spells it: "sm_90a", "gfx942" */
    km_vendor vendor;
    int version; /* 90 for sm_90a, 0x942 for gfx942 */
    km_matrix_unit matrix_unit;
    int sms;               /* nominal: the real count only sizes the grid */
    int warp;              /* threads that run in lockstep */
    int shared_bytes;      /* the most that one block may use */
    bool clusters;         /* thread block clusters and their distributed shared memory */
    bool dependent_launch; /* a kernel may start before the one ahead of it has finished */
} km_arch;

/* Looks up an architecture by its name, its compute capability or a card's name, as people and vendors' tools
 * spell them: "sm90", "9.0", "NVIDIA H100 80GB HBM3", "gfx942:xnack-". The error lists the known names. */
kmint_status km_arch_find(const char *target, const km_arch **arch);

/* The architecture whose code runs on an NVIDIA device of this compute capability. */
kmint_status km_arch_of_capability(int major, int minor, const km_arch **arch);

/* Every architecture in turn, then NULL. */
const km_arch *km_arch_at(size_t index);
