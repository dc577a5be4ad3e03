/* Keeps a user's kernel from including a file on the disk, whose changes would not reach its key. */
#pragma once

#include "backend/backend.h"

/* Refuses a source that names an absolute path in any #include, or that could read a file in a way that
 * km_compile_confined does not see. `name` is for the message. */
kmint_status km_check_includes(const char *name, const char *text, km_vendor vendor);

/* Compiles a copy of the unit in which an #include can find nothing but the unit's own headers. Whether an
 * #include is reached, and what a macro makes it name, is left to the compiler. Lines keep their numbers. */
kmint_status km_compile_confined(const km_unit *unit, km_buffer *code, km_buffer *log);
