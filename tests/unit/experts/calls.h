/* Calls of grouped_matmul and moe with packed operands, whose addresses are never followed. */
#pragma once

#include "ops/experts/experts.h"

enum { A, B, OUT, GROUPS, A_SCALE, B_SCALE, DOWN, WEIGHTS, WORKSPACE };

/* Far from that of any other role. */
void *address(int role);

/* Per tensor, row or block, for a weight of [experts, n, k]. */
kmint_tensor weight_scales(int role, int scales, int64_t experts, int64_t n, int64_t k);

/* The entries must give their dtype. */
kmint_grouped_matmul_args grouped_call(const km_problem *entry, int64_t m, bool counts);
kmint_moe_args moe_call(const km_problem *entry, int64_t tokens, int64_t k);
