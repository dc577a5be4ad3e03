/* An insert-only hash table that any number of threads read and extend without a lock. Start from {0}. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { KM_TABLE_BUCKET_BITS = 12, KM_TABLE_BUCKETS = 1 << KM_TABLE_BUCKET_BITS, KM_TABLE_KEY_WORDS = 12 };

/* An item's key: a device context, and either a problem or a hash padded with zeros. */
typedef struct km_table_key {
    uint64_t device_context;
    uint64_t words[KM_TABLE_KEY_WORDS];
} km_table_key;

/* The first member of every item. */
typedef struct km_table_item {
    struct km_table_item *next;
    km_table_key key;
} km_table_item;

typedef struct km_table {
    _Atomic(km_table_item *) buckets[KM_TABLE_BUCKETS];
} km_table;

km_table_item *km_table_find(const km_table *table, const km_table_key *key);

/* Returns `item`, which is now visible to all threads, or the one that already has its key. */
km_table_item *km_table_insert(km_table *table, km_table_item *item);

/* `visit` may free its item, if the table is not used again. */
void km_table_each(const km_table *table, void (*visit)(km_table_item *item, void *user), void *user);
