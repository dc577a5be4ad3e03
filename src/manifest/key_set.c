/* Open addressing. The keys are hashes already, so their first bytes choose the slot. */
#include "manifest/key_set.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct km_key_slot {
    km_key key;
    bool used;
};

static struct km_key_slot *slot_for(const km_key_set *set, km_key key) {
    size_t index;
    memcpy(&index, key.bytes, sizeof index);
    for (;; index++) {
        struct km_key_slot *slot = &set->slots[index & (set->capacity - 1)];
        if (!slot->used || memcmp(&slot->key, &key, sizeof key) == 0)
            return slot;
    }
}

static kmint_status grow(km_key_set *set) {
    km_key_set larger = {.capacity = set->capacity ? 2 * set->capacity : 64, .count = set->count};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return km_out_of_memory();
    for (size_t i = 0; i < set->capacity; i++)
        if (set->slots[i].used)
            *slot_for(&larger, set->slots[i].key) = set->slots[i];
    free(set->slots);
    *set = larger;
    return KMINT_OK;
}

kmint_status km_key_set_add(km_key_set *set, km_key key, bool *added) {
    if (2 * set->count >= set->capacity)
        KM_TRY(grow(set));
    struct km_key_slot *slot = slot_for(set, key);
    *added = !slot->used;
    set->count += *added;
    *slot = (struct km_key_slot){key, true};
    return KMINT_OK;
}

kmint_status km_key_set_add_bytes(km_key_set *set, const void *bytes, size_t size, uint64_t scope,
                                  bool *added) {
    const XXH128_hash_t hash = XXH3_128bits_withSeed(bytes, size, scope);
    km_key key;
    memcpy(key.bytes, &hash, sizeof key.bytes);
    return km_key_set_add(set, key, added);
}

void km_key_set_free(km_key_set *set) {
    free(set->slots);
    *set = (km_key_set){0};
}
