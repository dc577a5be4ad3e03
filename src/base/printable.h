/* Text from files and users, made safe for a terminal, JSON or XML. */
#pragma once

#include "base/buffer.h"

/* Appends `text`, with U+FFFD in place of broken UTF-8 and of control characters but tab and newline. */
void km_append_printable(km_buffer *out, const char *text);
