/* The sealed form of a record, which checksums cover and the remote stores, so it never changes:
 * checksum, key, two little-endian 32-bit numbers, seven texts that each end in a NUL, and the code. */
#include "store/record.h"

#include "base/util.h"

#include <endian.h>
#include <string.h>
#include <xxhash.h>

typedef struct head {
    km_key checksum;
    km_key key;
    uint32_t compiler_version;
    uint32_t registers;
} head;

km_key km_checksum(const void *bytes, size_t size) {
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes, size));
    km_key checksum;
    memcpy(checksum.bytes, canonical.digest, sizeof checksum.bytes);
    return checksum;
}

static km_key checksum_of_sealed(const char *sealed, size_t size) {
    return km_checksum(sealed + sizeof(km_key), size - sizeof(km_key));
}

void km_record_seal(const km_record *record, km_buffer *sealed) {
    const head start = {.key = record->key,
                        .compiler_version = htole32((uint32_t)record->compiler_version),
                        .registers = htole32((uint32_t)record->registers)};
    const char *texts[] = KM_RECORD_TEXTS(record->);
    sealed->size = 0;
    km_buffer_append(sealed, &start, sizeof start);
    for (size_t i = 0; i < KM_COUNT(texts); i++)
        km_buffer_append(sealed, texts[i], strlen(texts[i]) + 1);
    km_buffer_append(sealed, record->code, record->code_size);
    if (sealed->failed)
        return;
    const km_key checksum = checksum_of_sealed(sealed->data, sealed->size);
    memcpy(sealed->data, &checksum, sizeof checksum);
}

bool km_record_unseal(const void *sealed, size_t size, km_record *record) {
    head start;
    if (size < sizeof start)
        return false;
    memcpy(&start, sealed, sizeof start);
    const km_key checksum = checksum_of_sealed(sealed, size);
    if (memcmp(&checksum, &start.checksum, sizeof checksum) != 0)
        return false;

    record->key = start.key;
    record->compiler_version = (int)le32toh(start.compiler_version);
    record->registers = (int)le32toh(start.registers);
    const char **texts[] = KM_RECORD_TEXTS(&record->);
    const char *next = (const char *)sealed + sizeof start;
    const char *end = (const char *)sealed + size;
    for (size_t i = 0; i < KM_COUNT(texts); i++) {
        const char *terminator = memchr(next, '\0', (size_t)(end - next));
        if (!terminator)
            return false;
        *texts[i] = next;
        next = terminator + 1;
    }
    record->code = next;
    record->code_size = (size_t)(end - next);
    return true;
}

km_outcome km_query_judge(const km_query *query, const km_record *record) {
    if (memcmp(&query->key, &record->key, sizeof query->key) != 0)
        return KM_DAMAGED;
    if (query->compiler && strcmp(query->compiler, record->compiler) != 0)
        return KM_OTHER_COMPILER;
    for (size_t i = 0; i < query->refused_count; i++) {
        const km_key checksum = km_checksum(record->code, record->code_size);
        if (memcmp(&checksum, &query->refused[i], sizeof checksum) == 0)
            return KM_OTHER_COMPILER;
    }
    return km_driver_loads(query->driver_version, record->compiler_version) ? KM_DONE : KM_OTHER_COMPILER;
}
