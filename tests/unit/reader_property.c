/* The fuzzer's property, on seeded mutations of its starting files. */
#include "support/reader_property.h"

#include "base/util.h"
#include "manifest/json_file.h"
#include "support/numbers.h"
#include "support/program.h"
#include "support/test.h"

TestSuite(readers, .init = km_enter_scratch, .fini = km_leave_scratch);

/* Replaces a value, which mostly leaves valid JSON, or a few bytes, which mostly does not. */
static void mutate(km_buffer *text, uint64_t *seed) {
    static const char *const values[] = {"0",
                                         "1",
                                         "-1",
                                         "2",
                                         "7",
                                         "64",
                                         "128.0",
                                         "0.5",
                                         "1e9",
                                         "16777216",
                                         "2147483648",
                                         "1e999",
                                         "-Infinity",
                                         "NaN",
                                         "null",
                                         "true",
                                         "[]",
                                         "{}",
                                         "[null]",
                                         "\"\"",
                                         "\"bf16\"",
                                         "\"e5m2\"",
                                         "\"row\"",
                                         "\"topk\"",
                                         "\"re:(\"",
                                         "\"\\u0000\"",
                                         "\"\xFF\"",
                                         "/*",
                                         "\"",
                                         "\\",
                                         "18446744073709551616"};
    enum { NEAR_SIZES = 7 }; /* the first values, which take half of the turns */
    size_t start = (size_t)km_random_between(seed, 0, (int64_t)text->size);
    size_t length = (size_t)km_random_between(seed, 0, km_min(3, (int64_t)(text->size - start)));
    const char *colon = strchr(text->data + start, ':');
    if (colon && km_random(seed) % 4 != 0) {
        start = (size_t)(colon + 1 - text->data);
        length = strcspn(colon + 1, ",}");
    }
    km_buffer changed = {0};
    km_buffer_printf(&changed, "%.*s%s%s", (int)start, text->data,
                     values[km_random(seed) % (km_random(seed) % 2 ? NEAR_SIZES : KM_COUNT(values))],
                     text->data + start + length);
    km_buffer_free(text);
    *text = changed;
}

Test(readers, refuse_by_name_or_read_what_prints_back_the_same) {
    static const char *const seeds[] = {KM_SOURCE_DIR "/tests/fuzz/seeds/manifest.json",
                                        KM_SOURCE_DIR "/tests/fuzz/seeds/latent.json",
                                        KM_SOURCE_DIR "/tests/fuzz/seeds/nested.json"};
    enum { ROUNDS = 500 };
    uint64_t seed = 2024;
    for (size_t i = 0; i < KM_COUNT(seeds); i++) {
        int accepted = 0;
        for (int round = 0; round < ROUNDS; round++) {
            km_buffer text = {0};
            KM_ASSERT_OK(km_text_read(seeds[i], &text));
            for (int changes = round % 3; changes >= 0; changes--)
                mutate(&text, &seed);
            const char *fault = km_readers_fault(text.data, "config.json", 1 + round % 2, &accepted);
            cr_assert_null(fault, "%s: %s\n%s", fault, kmint_last_error(), text.data);
            km_buffer_free(&text);
        }
        cr_assert(accepted > ROUNDS / 50 && accepted < ROUNDS, "%d of %s's mutations were read", accepted,
                  seeds[i]);
    }
}
