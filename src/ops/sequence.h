/* A call that is several launches, one after another on its stream, with scratch memory from the caller. */
#pragma once

#include "ops/op.h"

enum { KM_MAX_LAUNCHES = 8 };

/* It lives on the stack, and is not zeroed first. */
struct km_sequence {
    km_call calls[KM_MAX_LAUNCHES]; /* none of which is empty */
    int count;
    km_problem entry; /* the canonical manifest entry that covers the call; `plan --seen` gives it */
    const kmint_tensor *workspace;
    size_t taken;   /* the bytes of workspace that the call needs */
    bool measuring; /* only `taken` is wanted: every address is made up, and there is no workspace */
};

/* ---- For an op's `compose` ---- */

/* Takes room in the workspace, and returns its address, which is a multiple of 16. What it holds is unknown.
 * How much an op takes must not depend on any address. Where the workspace is short, the address is a made-up
 * one, and the call is refused before anything is launched. */
void *km_sequence_take(km_sequence *sequence, int64_t bytes);

/* Whether the workspace holds all that has been taken. */
bool km_sequence_has_room(const km_sequence *sequence);

/* A packed row-major matrix in the workspace. */
kmint_tensor km_sequence_matrix(km_sequence *sequence, kmint_dtype dtype, int64_t rows, int64_t columns);

/* Appends the launch that the op describes from these arguments, unless it is empty. */
kmint_status km_sequence_add(km_sequence *sequence, const km_op *op, const void *args);

/* For an op's `expand`: completes the entry of one of its parts, and visits that entry's problems. */
kmint_status km_expand_part(const km_op *op, km_problem part, km_problem_visitor visit, void *user);

/* ---- For whatever runs a call ---- */

/* The launches of a call of any op, be it a single one. */
kmint_status km_sequence_describe(const km_op *op, const void *args, km_sequence *sequence);

/* The bytes of workspace that the call needs. No address matters, so this overwrites them in `args`. */
kmint_status km_sequence_measure(const km_op *op, void *args, size_t *bytes);
