#include "support/pack.h"

#include "store/store.h"
#include "support/test.h"

static kmint_status take(size_t index, km_record *record, void *records) {
    *record = ((const km_record *)records)[index];
    return KMINT_OK;
}

void km_write_pack_of(const char *path, km_record *records, size_t count) {
    KM_ASSERT_OK(km_pack_write(path, count, take, records));
}
