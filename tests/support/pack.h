/* Packs of records that a test holds in memory. */
#pragma once

#include "store/record.h"

void km_write_pack_of(const char *path, km_record *records, size_t count);
