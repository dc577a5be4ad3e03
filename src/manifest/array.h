/* Arrays that grow by one item at a time. */
#pragma once

#include <stdlib.h>

/* `items`, or its replacement, with room after its `count` items; NULL, with `items` intact, if there is no
 * memory. The capacity is always the next power of two, so it need not be kept. */
static inline void *km_array_grow(void *items, size_t count, size_t item_size) {
    const int full = (count & (count - 1)) == 0;
    return full ? reallocarray(items, count ? 2 * count : 1, item_size) : items;
}
