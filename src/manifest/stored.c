#include "manifest/stored.h"

#include "manifest/kernels.h"
#include "manifest/manifest.h"

#include <string.h>

bool km_record_is_current(const km_record *record) {
    static const char users[] = "{\"op\": \"" KM_USER_KERNEL_OP "\"";
    if (strncmp(record->problem, users, strlen(users)) == 0)
        return true;
    km_listed_kernel kernel = {0};
    km_unit unit;
    km_request request;
    if (km_arch_find(record->target, &kernel.arch) != KMINT_OK ||
        km_problem_parse(record->problem, &kernel.problem) != KMINT_OK ||
        km_listed_kernel_request(&kernel, &unit, &request) != KMINT_OK)
        return false;
    const km_key key = km_unit_key(&unit);
    km_unit_free(&unit);
    return memcmp(&key, &record->key, sizeof key) == 0;
}
