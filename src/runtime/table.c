#include "runtime/table.h"

#include <string.h>

/* This runs on every call. Each word has its own multiplier, so the CPU can do the multiplications in
 * parallel. */
static size_t bucket_of(const km_table_key *key) {
    const uint64_t golden = 0x9e3779b97f4a7c15;
    uint64_t sum = key->device_context;
    for (int i = 0; i < KM_TABLE_KEY_WORDS; i++)
        sum += key->words[i] * (golden >> (2 * i) | 1);
    return (sum ^ sum >> 32) * golden >> (64 - KM_TABLE_BUCKET_BITS);
}

static km_table_item *find_from(km_table_item *item, const km_table_key *key) {
    while (item && memcmp(&item->key, key, sizeof *key) != 0)
        item = item->next;
    return item;
}

km_table_item *km_table_find(const km_table *table, const km_table_key *key) {
    return find_from(atomic_load_explicit(&table->buckets[bucket_of(key)], memory_order_acquire), key);
}

km_table_item *km_table_insert(km_table *table, km_table_item *item) {
    _Atomic(km_table_item *) *bucket = &table->buckets[bucket_of(&item->key)];
    km_table_item *head = atomic_load(bucket);
    do {
        km_table_item *earlier = find_from(head, &item->key);
        if (earlier)
            return earlier;
        item->next = head;
    } while (!atomic_compare_exchange_weak(bucket, &head, item));
    return item;
}

void km_table_each(const km_table *table, void (*visit)(km_table_item *item, void *user), void *user) {
    for (size_t i = 0; i < KM_TABLE_BUCKETS; i++)
        for (km_table_item *item = atomic_load(&table->buckets[i]), *next; item; item = next) {
            next = item->next;
            visit(item, user);
        }
}
