#include "backend/rtc.h"

#include "backend/exit_gate.h"
#include "base/error.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int create_program(const km_rtc *rtc, const km_unit *unit, void **program) {
    const size_t count = unit->header_count;
    const char **texts = calloc(2 * count + 1, sizeof *texts);
    if (!texts)
        return KM_RTC_OUT_OF_MEMORY;
    const char **names = texts + count;
    for (size_t i = 0; i < count; i++) {
        texts[i] = unit->headers[i].text;
        names[i] = unit->headers[i].name;
    }
    const int result =
        rtc->create(program, km_buffer_text(&unit->source), "unit.cu", (int)count, texts, names);
    free(texts);
    return result;
}

/* NVRTC's size counts a final NUL, and hipRTC's does not. */
static void read_log(const km_rtc *rtc, void *program, km_buffer *log) {
    size_t size = 0;
    rtc->log_size(program, &size);
    char *text = size > 0 ? km_buffer_extend(log, size) : NULL;
    if (!text)
        return;
    rtc->log(program, text);
    log->size -= size - strlen(text);
}

static int read_code(const km_rtc *rtc, void *program, km_buffer *code) {
    size_t size = 0;
    const int result = rtc->code_size(program, &size);
    if (result != 0)
        return result;
    char *bytes = km_buffer_extend(code, size);
    return bytes ? rtc->code(program, bytes) : KM_RTC_OUT_OF_MEMORY;
}

static int is_cancelled(void *flag, void *reserved) {
    (void)reserved;
    return *(const atomic_bool *)flag;
}

static int run_program(const km_rtc *rtc, const km_unit *unit, const char *const *options, km_buffer *code,
                       km_buffer *log) {
    const char *all[KM_RTC_MAX_OPTIONS + KM_MAX_OPTIONS];
    int count = 0;
    for (size_t i = 0; options[i]; i++)
        all[count++] = options[i];
    for (size_t i = 0; unit->options[i]; i++)
        all[count++] = unit->options[i];

    void *program = NULL;
    int result = create_program(rtc, unit, &program);
    if (result != 0)
        return result;
    if (unit->cancel && rtc->set_flow_callback)
        rtc->set_flow_callback(program, is_cancelled, (void *)unit->cancel);
    result = rtc->compile(program, count, all);
    read_log(rtc, program, log);
    if (result == 0)
        result = read_code(rtc, program, code);
    rtc->destroy(&program);
    return result;
}

int km_rtc_compile(const km_rtc *rtc, const km_unit *unit, const char *const *options, km_buffer *code,
                   km_buffer *log) {
    if (km_exit_gate_enter() != KMINT_OK)
        return KM_RTC_EXITING;
    /* NVRTC before 12.6.2 leaves the thread in the C locale, in which Python reads files as ASCII. */
    const locale_t callers = uselocale((locale_t)0);
    const int result = run_program(rtc, unit, options, code, log);
    uselocale(callers);
    km_exit_gate_renew();
    km_exit_gate_leave();
    return result;
}

kmint_status km_rtc_status(const km_rtc *rtc, int result, const km_unit *unit, const km_buffer *log,
                           const char *before, const char *after) {
    if (result == KM_RTC_EXITING)
        return KMINT_ERROR_COMPILE;
    if (result == KM_RTC_OUT_OF_MEMORY || log->failed)
        return km_out_of_memory();
    if (result != 0)
        return km_fail(KMINT_ERROR_COMPILE, "%s did not compile for %s (%s):\n%s", unit->entry,
                       unit->arch->name, rtc->error_text(result), km_buffer_text(log));
    char report[320];
    snprintf(report, sizeof report, "%s%s%s", before, unit->entry, after);
    if (strstr(km_buffer_text(log), report))
        return KMINT_OK;
    return km_fail(KMINT_ERROR_COMPILE, "the source defines no extern \"C\" __global__ function named %s",
                   unit->entry);
}
