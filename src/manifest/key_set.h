/* A set of content hashes. Start from {0}. */
#pragma once

#include "base/key.h"

#include <kmint.h>
#include <stdbool.h>

typedef struct km_key_set {
    struct km_key_slot *slots;
    size_t capacity;
    size_t count;
} km_key_set;

/* `added` is false if the set held the key already. */
kmint_status km_key_set_add(km_key_set *set, km_key key, bool *added);

/* Adds the hash of some bytes. Equal bytes in different scopes are different members. */
kmint_status km_key_set_add_bytes(km_key_set *set, const void *bytes, size_t size, uint64_t scope,
                                  bool *added);

void km_key_set_free(km_key_set *set);
