#include "jit/settings.h"

#include "base/error.h"
#include "base/util.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const uint64_t default_cache_bytes = UINT64_C(2) << 30;
static const km_deadlines default_deadlines = {.compile = 30, .busy = 5, .remote = 1, .remote_rest = 60};

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *otherwise) {
    const char *value = secure_getenv(name);
    return value && value[0] ? value : otherwise;
}

kmint_status km_parse_bytes(const char *name, const char *text, uint64_t *bytes) {
    /* Not strtod, whose decimal point is the host program's locale's. */
    const char *next = text + strspn(text, " ");
    const bool has_number = isdigit((unsigned char)*next);
    double value = 0, place = 1;
    for (; isdigit((unsigned char)*next); next++)
        value = 10 * value + (*next - '0');
    if (*next == '.')
        for (next++; isdigit((unsigned char)*next); next++) {
            value = 10 * value + (*next - '0');
            place *= 10;
        }
    next += strspn(next, " ");

    static const char prefixes[] = "KMGT";
    const char *prefix = *next ? strchr(prefixes, toupper((unsigned char)*next)) : NULL;
    if (prefix) {
        next++;
        const double step = toupper((unsigned char)*next) == 'B' ? 1000 : 1024;
        for (const char *power = prefixes; power <= prefix; power++)
            value *= step;
        next += toupper((unsigned char)*next) == 'I';
    }
    next += toupper((unsigned char)*next) == 'B';
    if (!has_number || next[strspn(next, " \r")] != '\0' || !(value / place < 0x1p62))
        return km_fail(KMINT_ERROR_INVALID, "%s is \"%s\"; it must be a size such as 500M, 2GiB or 1000000",
                       name, text);
    *bytes = (uint64_t)(value / place);
    return KMINT_OK;
}

/* The ways to spell one value of a setting, ended by NULL. Messages use the first. */
typedef const char *const spellings[4];

static bool is_spelled(const char *text, spellings words) {
    text += strspn(text, " ");
    const size_t length = strcspn(text, " \r");
    for (size_t i = 0; words[i]; i++)
        if (strlen(words[i]) == length && strncasecmp(text, words[i], length) == 0)
            return text[length + strspn(text + length, " \r")] == '\0';
    return false;
}

/* If `choice` is zero, sets it from the environment variable `name`, or else to `otherwise`. `values` is in
 * the order of the setting's enum, whose first value is 1. */
static kmint_status read_choice(const char *name, spellings *values, int count, int otherwise, int *choice) {
    if (*choice < 0 || *choice > count)
        return km_fail(KMINT_ERROR_INVALID, "the option for %s is %d; it must be from 0 to %d", name, *choice,
                       count);
    if (*choice != 0)
        return KMINT_OK;
    const char *text = variable(name, values[otherwise - 1][0]);
    km_buffer known = {0};
    for (int i = 0; i < count; i++) {
        if (is_spelled(text, values[i]))
            *choice = i + 1;
        km_buffer_printf(&known, "%s%s", i == 0 ? "" : i + 1 < count ? ", " : " or ", values[i][0]);
    }
    if (*choice == 0)
        km_set_error("%s is \"%s\"; it must be %s", name, text, km_buffer_text(&known));
    km_buffer_free(&known);
    return *choice ? KMINT_OK : KMINT_ERROR_INVALID;
}

kmint_status km_settings_read(const kmint_options *options, km_settings *settings) {
    const kmint_options given = options ? *options : (kmint_options){0};
    static spellings modes[] = {{"on-miss", "on_miss"}, {"never"}, {"ahead"}};
    /* Errors are returned and never logged, so logging only errors means logging nothing. */
    static spellings levels[] = {{"off", "none", "error"}, {"warning", "warn"}, {"info"}, {"debug", "trace"}};
    int mode = (int)given.compile, level = (int)given.log_level;
    KM_TRY(read_choice("KMINT_COMPILE", modes, KM_COUNT(modes), KMINT_COMPILE_AHEAD, &mode));
    KM_TRY(read_choice("KMINT_LOG", levels, KM_COUNT(levels), KMINT_LOG_WARNING, &level));

    const bool cache_typed = given.cache && given.cache[0];
    *settings = (km_settings){
        .cache = cache_typed ? given.cache : variable("KMINT_CACHE", NULL),
        .cache_typed = cache_typed,
        .packs = given.packs ? given.packs : variable("KMINT_PACKS", ""),
        .remote = given.remote ? given.remote : variable("KMINT_REMOTE", ""),
        .cache_bytes = given.cache_bytes ? given.cache_bytes : default_cache_bytes,
        .may_compile = mode != KMINT_COMPILE_NEVER,
        .compiles_ahead = mode == KMINT_COMPILE_AHEAD,
        .mode = KM_STORE_USE,
        .deadlines = default_deadlines,
        .logger = {(kmint_log_level)level, given.log, given.log_user},
    };
    const char *size = given.cache_bytes ? NULL : variable("KMINT_CACHE_SIZE", NULL);
    if (size)
        KM_TRY(km_parse_bytes("KMINT_CACHE_SIZE", size, &settings->cache_bytes));
    if (settings->cache_bytes == 0)
        return km_fail(KMINT_ERROR_INVALID, "KMINT_CACHE_SIZE is \"%s\"; it must be more than zero", size);
    return KMINT_OK;
}

km_store *km_settings_open_cache(const km_settings *settings) {
    const km_store_options options = {settings->cache, settings->mode, settings->cache_bytes,
                                      settings->deadlines.busy, settings->cache_typed};
    km_store *cache = km_store_open_cache(&options);
    if (cache && settings->cache && km_store_folder(cache)->diverted)
        km_log(&settings->logger, KMINT_LOG_WARNING,
               "the cache folder %s is on a network file system, where SQLite's locks are not safe; using %s",
               settings->cache, km_store_name(cache));
    return cache;
}
