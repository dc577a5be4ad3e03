#include "support/hiprtc.h"

#include "support/test.h"

#include <stdlib.h>
#include <string.h>

const km_compiler_info *km_need_hiprtc(void) {
    const km_compiler_info *info;
    if (km_hiprtc.open(&info) != KMINT_OK) {
        const char *required = getenv("KMINT_REQUIRE_HIPRTC");
        cr_assert(!required || strcmp(required, "1") != 0, "KMINT_REQUIRE_HIPRTC is set, but %s",
                  kmint_last_error());
        cr_skip_test("%s", kmint_last_error());
    }
    km_buffer prefix = {0}, path = {0};
    km_buffer_printf(&prefix, "%.*s..", (int)(basename(info->path) - info->path), info->path);
    km_buffer_printf(&path, "%s/llvm/bin:%s/bin:%s", prefix.data, prefix.data, getenv("PATH"));
    setenv("KM_ROCM", prefix.data, 1);
    setenv("PATH", path.data, 1);
    km_buffer_free(&prefix);
    km_buffer_free(&path);
    return info;
}
