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

/* An instruction of `width`, up to its first operand after the accumulators. */
static void write_opcode(km_wgmma wgmma, int width, km_buffer *source) {
    km_buffer_printf(source, "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {%%0", width,
                     km_dtype_is_fp8(wgmma.a) ? 32 : 16, km_dtype_name(wgmma.a), km_dtype_name(wgmma.b));
    for (int i = 1; i < width / 2; i++)
        km_buffer_printf(source, ",%%%d", i);
    km_buffer_printf(source, "}, ");
}

/* `b` is the number of that operand among the inputs. */
static void write_instruction(km_wgmma wgmma, int b, km_buffer *source) {
    const int inputs = wgmma.width / 2, a = inputs + 2;
    const bool fp8 = km_dtype_is_fp8(wgmma.a);
    write_opcode(wgmma, wgmma.width, source);
    if (wgmma.a_in_registers)
        km_buffer_printf(source, "{%%%d,%%%d,%%%d,%%%d}", a, a + 1, a + 2, a + 3);
    else
        km_buffer_printf(source, "%%%d", a);
    km_buffer_printf(source, ", %%%d, accumulate, 1, 1", inputs + b);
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
    write_instruction(wgmma, b, source);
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

/* Two instructions that are committed together. Each moves the descriptors' low words on by their steps. */
static void write_pair(km_wgmma widest, int width, km_buffer *source) {
    const int inputs = widest.width / 2;
    for (int i = 0; i < 2; i++) {
        km_buffer_printf(source, "mov.b64 a, {a_low, a_high}; mov.b64 b, {b_low, b_high};");
        write_opcode(widest, width, source);
        km_buffer_printf(source, "a, b, 1, 1, 1, %%%d, %%%d;%s", inputs, inputs + 1,
                         i == 1 ? "wgmma.commit_group.sync.aligned;" : "");
        km_buffer_printf(source, "add.u32 a_low, a_low, %%%d; add.u32 b_low, b_low, %%%d;", inputs + 4,
                         inputs + 5);
    }
}

/* ptxas's time grows with the accumulators that the source names. So a width from this one on has one pair in
 * a loop, whose branch a pair of narrower instructions would not hide. */
enum { LEAST_LOOPED_WIDTH = 128 };

/* Branches in C++ would give the same code as this jump table, but take several times as long to compile. */
static void write_jump_table(km_wgmma widest, int least, int step, km_buffer *source) {
    const int inputs = widest.width / 2;
    write_head(widest, "multiply_k_block", "u64 a, u64 b, u32 a_step, u32 b_step, u32 columns", source);
    km_buffer_printf(source,
                     ".reg .b64 a, b; .reg .b32 a_low, a_high, b_low, b_high, b_end; .reg .pred more;"
                     "mov.b64 {a_low, a_high}, %%%d; mov.b64 {b_low, b_high}, %%%d;"
                     "mad.lo.u32 b_end, %%%d, 4, b_low; widths: .branchtargets ",
                     inputs + 2, inputs + 3, inputs + 5);
    for (int width = widest.width; width >= least; width -= step)
        km_buffer_printf(source, "width%d, ", width);
    km_buffer_printf(source, "done; brx.idx.uni %%%d, widths;", inputs + 6);
    for (int width = widest.width; width >= least; width -= step) {
        km_buffer_printf(source, "\"\n        \"width%d: wgmma.fence.sync.aligned;", width);
        write_pair(widest, width, source);
        if (width >= LEAST_LOOPED_WIDTH)
            km_buffer_printf(source, "setp.ne.u32 more, b_low, b_end; @more bra.uni width%d;", width);
        else
            write_pair(widest, width, source);
        km_buffer_printf(source, "bra.uni done;");
    }
    km_buffer_printf(source, "done:");
    write_operands(widest, "+f", source);
    km_buffer_printf(source, "\"l\"(a), \"l\"(b), \"r\"(a_step), \"r\"(b_step), ");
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
