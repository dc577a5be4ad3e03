/* Compiles a kernel with the real compiler, past the cache, and looks at what came out. */
#pragma once

#include "ops/op.h"
#include "support/test.h"

typedef struct km_compiled {
    km_buffer code;
    km_buffer log;
    char *name; /* for messages: the target and the constants */
    km_vendor vendor;
} km_compiled;

/* These fail the test on a compile error or warning, a spill, a stack frame or serialised wgmma. */
km_compiled km_compile_recipe(const km_recipe *recipe, const km_arch *arch);
km_compiled km_compile_problem(const km_problem *problem, const char *target);

/* The text that nvdisasm or llvm-objdump, which must be on PATH, makes of a kernel. The caller frees it. */
km_buffer km_disassemble(const km_compiled *compiled);

/* Fails the test unless the disassembly holds each of the space-separated words, as in "HGMMA UTMALDG". */
void km_assert_instructions(const km_compiled *compiled, const char *words);

void km_compiled_free(km_compiled *compiled);
