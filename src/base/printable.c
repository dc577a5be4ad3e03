#include "base/printable.h"

#include <stdint.h>

/* The length of the character at `text`, or 0 if it is broken UTF-8, a control or one that XML forbids. */
static size_t printable_length(const unsigned char *text) {
    if (text[0] < 0x80)
        return (text[0] >= ' ' && text[0] != 0x7F) || text[0] == '\t' || text[0] == '\n';
    if (text[0] < 0xC2 || text[0] > 0xF4)
        return 0;
    const size_t length = 2U + (text[0] >= 0xE0) + (text[0] >= 0xF0);
    uint32_t code = text[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3FU);
    }
    static const uint32_t least[] = {[2] = 0xA0, [3] = 0x800, [4] = 0x10000};
    const bool reserved = (code >= 0xD800 && code <= 0xDFFF) || code == 0xFFFE || code == 0xFFFF;
    return code >= least[length] && code <= 0x10FFFF && !reserved ? length : 0;
}

void km_append_printable(km_buffer *out, const char *text) {
    while (*text) {
        text += text[0] == '\r' && text[1] == '\n';
        const size_t length = printable_length((const unsigned char *)text);
        km_buffer_append(out, length ? text : "\xEF\xBF\xBD", length ? length : 3);
        text += length ? length : 1;
    }
}
