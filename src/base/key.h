/* A 128-bit content hash. */
#pragma once

#include <stdint.h>
#include <stdio.h>

typedef struct km_key {
    uint8_t bytes[16];
} km_key;

typedef struct km_key_text {
    char hex[33];
} km_key_text;

static inline km_key_text km_key_format(km_key key) {
    km_key_text text;
    for (size_t i = 0; i < sizeof key.bytes; i++)
        snprintf(text.hex + 2 * i, 3, "%02x", key.bytes[i]);
    return text;
}
