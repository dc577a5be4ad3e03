/* Finding an op by its id. This file depends on every op, so ops name each other's tables instead. */
#include "ops/op.h"

#include "base/dtype.h"

#define ADDRESS(id, name, args) &km_op_##name,
static const km_op *const ops[KM_OP_COUNT] = {KM_OPS(ADDRESS, ADDRESS, ADDRESS)};

const km_op *km_op_at(km_op_id id) {
    return ops[id];
}

void km_problem_print(const km_problem *problem, km_buffer *text) {
    const km_op *op = km_op_at((km_op_id)problem->op);
    km_buffer_printf(text, "{\"op\": \"%s\"", op->name);
    for (int i = 0; op->fields[i].name; i++) {
        const km_field *field = &op->fields[i];
        const int32_t value = problem->field[i];
        if (value == 0 || !field->name[0])
            continue;
        km_buffer_printf(text, ", \"%s\": ", field->name);
        switch (field->kind) {
        case KM_FIELD_SIZE: km_buffer_printf(text, "%d", value); break;
        case KM_FIELD_DTYPE: km_buffer_printf(text, "\"%s\"", km_dtype_name((kmint_dtype)value)); break;
        case KM_FIELD_FLAG: km_buffer_printf(text, "true"); break;
        case KM_FIELD_CHOICE: km_buffer_printf(text, "\"%s\"", field->choices[value]); break;
        }
    }
    km_buffer_printf(text, "}");
}
