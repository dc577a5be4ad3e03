/* In inline assembly each accumulator is an operand of its own, and the inputs are numbered after them. No
 * C++ template can spell that, so these functions write it. Every wrapper's first two inputs are its
 * transposes. */
#include "ops/wgmma.h"

#include "base/dtype.h"

static void write_head(km_wgmma wgmma, const char *name, const char *parameters, km_buffer *source) {
    static const char *const dtypes[] = {
        [KMINT_F16] = "F16", [KMINT_BF16] = "BF16", [KMINT_E4M3] = "E4M3", [KMINT_E5M2] = "E5M2"};
    km_buffer_printf(source,
                     "template <> template <%sint B_TRANSPOSED>\n"
                     "KM_METHOD void Wgmma<%d, %s, %s>::%s(float (&d)[%d], %s) {\n    asm volatile(\"{ ",
                     wgmma.a_in_registers ? "" : "int A_TRANSPOSED, ", wgmma.width, dtypes[wgmma.a],
                     dtypes[wgmma.b], name, wgmma.width / 2, parameters);
}

/* One instruction of `width`. `a` and `b` are the numbers of its operands among the inputs. */
static void write_instruction(km_wgmma wgmma, int width, int a, int b, const char *accumulate,
                              km_buffer *source) {
    const int inputs = wgmma.width / 2;
    const bool fp8 = km_dtype_is_fp8(wgmma.a);
    km_buffer_printf(source, "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {%%0", width, fp8 ? 32 : 16,
                     km_dtype_name(wgmma.a), km_dtype_name(wgmma.b));
    for (int i = 1; i < width / 2; i++)
        km_buffer_printf(source, ",%%%d", i);
    a += inputs;
    if (wgmma.a_in_registers)
        km_buffer_printf(source, "}, {%%%d,%%%d,%%%d,%%%d}", a, a + 1, a + 2, a + 3);
    else
        km_buffer_printf(source, "}, %%%d", a);
    km_buffer_printf(source, ", %%%d, %s, 1, 1", inputs + b, accumulate);
    if (!fp8 && !wgmma.a_in_registers)
        km_buffer_printf(source, ", %%%d", inputs);
    if (!fp8)
        km_buffer_printf(source, ", %%%d", inputs + 1);
    km_buffer_printf(source, ";");
}

/* Ends the assembly's text, and lists the accumulators and the transposes. */
static void write_operands(km_wgmma wgmma, const char *constraint, km_buffer *source) {
    km_buffer_printf(source, " }\"\n       ");
    for (int i = 0; i < wgmma.width / 2; i++)
        km_buffer_printf(source, "%s\"%s\"(d[%d])", i ? ", " : " : ", constraint, i);
    km_buffer_printf(source, "\n        : \"n\"(%s), \"n\"(B_TRANSPOSED), ",
                     wgmma.a_in_registers ? "0" : "A_TRANSPOSED");
}

static void write_multiply(km_wgmma wgmma, bool into_new, km_buffer *source) {
    static const char *const parameters[2][2] = {
        {"u64 a, u64 b, bool accumulate", "u64 a, u64 b"},
        {"const u32 (&a)[4], u64 b, bool accumulate", "const u32 (&a)[4], u64 b"}};
    const int b = wgmma.a_in_registers ? 6 : 3;
    write_head(wgmma, into_new ? "multiply_into_new" : "multiply", parameters[wgmma.a_in_registers][into_new],
               source);
    km_buffer_printf(source, ".reg .pred accumulate; setp.ne.b32 accumulate, %%%d, 0;",
                     wgmma.width / 2 + b + 1);
    write_instruction(wgmma, wgmma.width, 2, b, "accumulate", source);
    write_operands(wgmma, into_new ? "=f" : "+f", source);
    km_buffer_printf(source, "%s, \"l\"(b), \"r\"(%s));\n}\n",
                     wgmma.a_in_registers ? "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])" : "\"l\"(a)",
                     into_new ? "0" : "int(accumulate)");
}

void km_wgmma_write(const km_wgmma *instructions, size_t count, km_buffer *source) {
    km_buffer_printf(source, "#include \"primitives/wgmma.cuh\"\n");
    for (const km_wgmma *next = instructions; next < instructions + count; next++) {
        const km_wgmma *first = instructions;
        while (first->width != next->width || first->a != next->a || first->b != next->b ||
               first->a_in_registers != next->a_in_registers)
            first++;
        if (first == next) {
            write_multiply(*next, false, source);
            write_multiply(*next, true, source);
        }
    }
}

/* Branches in C++ would give the same code as this jump table, but take several times as long to compile. */
static void write_jump_table(km_wgmma widest, int least, int step, km_buffer *source) {
    write_head(widest, "multiply_k_block", "const u64 (&a)[4], const u64 (&b)[4], u32 columns", source);
    km_buffer_printf(source, "widths: .branchtargets ");
    for (int width = widest.width; width >= least; width -= step)
        km_buffer_printf(source, "width%d, ", width);
    km_buffer_printf(source, "done; brx.idx.uni %%%d, widths;", widest.width / 2 + 10);
    for (int width = widest.width; width >= least; width -= step) {
        km_buffer_printf(source, "\"\n        \"width%d: wgmma.fence.sync.aligned;", width);
        for (int i = 0; i < 4; i++)
            write_instruction(widest, width, 2 + i, 6 + i, "1", source);
        km_buffer_printf(source, "wgmma.commit_group.sync.aligned; bra.uni done;");
    }
    km_buffer_printf(source, "done:");
    write_operands(widest, "+f", source);
    for (int i = 0; i < 8; i++)
        km_buffer_printf(source, "\"l\"(%c[%d]), ", "ab"[i / 4], i % 4);
    km_buffer_printf(source, "\"r\"((%d - columns) / %d) : \"memory\");\n}\n", widest.width, step);
}

void km_wgmma_write_flexible(km_wgmma widest, int least, int step, km_buffer *source) {
    /* Compilers before 12.6 take half a minute over two dozen widths, so they get fewer. */
    km_buffer_printf(source, "#include \"primitives/wgmma.cuh\"\n"
                             "#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 6\n");
    write_jump_table(widest, least, 40, source);
    km_buffer_printf(source, "#else\n");
    write_jump_table(widest, least, step, source);
    km_buffer_printf(source, "#endif\n");
}
