/* What every Criterion test may use. Each test is a process of its own, so nothing here needs undoing. */
#pragma once

#include <criterion/criterion.h>
#include <kmint.h>

/* Asserts success, showing kmint's message otherwise. */
#define KM_ASSERT_OK(call) km_assert_status(call, KMINT_OK, "", #call, __FILE__, __LINE__)

/* Asserts a status, and that kmint's message holds `part`. */
#define KM_ASSERT_FAILS(call, status, part) km_assert_status(call, status, part, #call, __FILE__, __LINE__)

void km_assert_status(kmint_status found, kmint_status wanted, const char *part, const char *call,
                      const char *file, int line);

/* The test's own folder, which is made at the first call and removed when the test ends. */
const char *km_test_folder(void);

/* A new context whose cache is in km_test_folder(), with no packs or remote. The caller destroys it. */
kmint_context *km_test_context(void);

kmint_stats km_test_stats(const kmint_context *context);

/* Defines `name` as the text of a file under tests/, so that the program runs without the checkout. */
#define KM_EMBED(name, path)                                                                                 \
    __asm__(".pushsection .rodata\n" #name ":\n.incbin \"" KM_SOURCE_DIR "/tests/" path                      \
            "\"\n.byte 0\n.popsection");                                                                     \
    extern const char(name)[] __attribute__((visibility("hidden")))
