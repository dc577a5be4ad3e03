/* A temporary file in which worker processes leave sealed records for their parent, so that a pack is baked
 * with one record at a time in memory, and whether or not the cache can keep them. */
#pragma once

#include "store/record.h"

typedef struct km_spool km_spool;

/* Makes a nameless file, for `count` records, in the folder of `beside`. Children forked later share it. */
kmint_status km_spool_open(const char *beside, size_t count, km_spool **spool);
void km_spool_close(km_spool *spool);

kmint_status km_spool_put(km_spool *spool, size_t index, const km_buffer *sealed);

/* Reads a record into `sealed`, and points `record` into it. */
kmint_status km_spool_get(const km_spool *spool, size_t index, km_buffer *sealed, km_record *record);
