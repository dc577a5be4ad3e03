/* From a unit to a record. */
#pragma once

#include "jit/jit.h"

/* Appends a unit's headers in the form that records keep them. */
void km_unit_print_headers(const km_unit *unit, km_buffer *text);

/* Compiles the request's unit, and points `record` into `sealed`. */
kmint_status km_compile_record(const km_request *request, const km_compiler_info *compiler, km_buffer *sealed,
                               km_record *record);
