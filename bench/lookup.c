/* Times a look-up in a cache of 1,000 entries and in one of 100,000. It needs no GPU, and about 300 MB in
 * TMPDIR. Entries are far smaller than real ones, so that the search counts for more than the reading.
 * Exits 1 if the larger cache takes more than twice as long. */
#include "base/util.h"
#include "jit/settings.h"

#include <stdlib.h>
#include <unistd.h>

enum { SIZES = 2, SAMPLES = 5001, CODE_BYTES = 2000 };
static const unsigned entry_counts[SIZES] = {1000, 100000};

static void require(bool holds) {
    if (holds)
        return;
    fprintf(stderr, "lookup: %s\n", kmint_last_error());
    exit(1);
}

static km_store *open_cache(const char *folder, km_store_mode mode) {
    km_settings settings;
    require(km_settings_read(&(kmint_options){.cache = folder}, &settings) == KMINT_OK);
    settings.mode = mode;
    km_store *cache = km_settings_open_cache(&settings);
    require(cache != NULL);
    return cache;
}

static void fill(km_store *cache, unsigned count) {
    static const char code[CODE_BYTES];
    km_record record = {{{0}}, 13000, 32, "bench", "sm_90a", "kernel", "{}", "", "", "", code, sizeof code};
    for (unsigned i = 0; i < count; i++) {
        record.key = km_checksum(&i, sizeof i);
        require(km_store_put(cache, &record, true) == KM_DONE);
    }
}

/* Microseconds for one hit on a random key, checksum included. */
static double time_hit(km_store *cache, unsigned count) {
    static unsigned seed = 1;
    const unsigned number = (unsigned)rand_r(&seed) % count;
    const km_query query = {.key = km_checksum(&number, sizeof number), .compiler = "bench"};
    km_buffer sealed = {0};
    km_record record;
    const double start = km_now();
    require(km_store_find(cache, &query, &sealed, &record) == KM_DONE);
    const double seconds = km_now() - start;
    km_buffer_free(&sealed);
    return 1e6 * seconds;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool report(const char *label, double times[SIZES][SAMPLES]) {
    for (size_t size = 0; size < SIZES; size++)
        qsort(times[size], SAMPLES, sizeof(double), compare_times);
    const double small = times[0][SAMPLES / 2], large = times[1][SAMPLES / 2];
    printf("%-24s %10.1f %10.1f %7.2f\n", label, small, large, large / small);
    return large <= 2 * small;
}

static void remove_cache(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.4000s/kernels.db", folder);
    unlink(path);
    rmdir(folder);
}

int main(void) {
    const char *temporary = getenv("TMPDIR");
    char folders[SIZES][PATH_MAX];
    km_store *caches[SIZES];
    for (size_t size = 0; size < SIZES; size++) {
        snprintf(folders[size], PATH_MAX, "%s/kmint-lookup-XXXXXX", temporary ? temporary : "/tmp");
        if (!mkdtemp(folders[size])) {
            perror(folders[size]);
            return 1;
        }
        caches[size] = open_cache(folders[size], KM_STORE_USE);
        fill(caches[size], entry_counts[size]);
    }

    /* The sizes take turns, so that a change in the machine's load falls on both. */
    static double later[SIZES][SAMPLES], first[SIZES][SAMPLES];
    for (size_t i = 0; i < SAMPLES; i++)
        for (size_t size = 0; size < SIZES; size++)
            later[size][i] = time_hit(caches[size], entry_counts[size]);
    for (size_t i = 0; i < SAMPLES; i++) {
        for (size_t size = 0; size < SIZES; size++) {
            km_store *fresh = open_cache(folders[size], KM_STORE_INSPECT);
            first[size][i] = time_hit(fresh, entry_counts[size]);
            km_store_close(fresh);
        }
    }
    for (size_t size = 0; size < SIZES; size++) {
        km_store_close(caches[size]);
        remove_cache(folders[size]);
    }

    printf("%-24s %10u %10u %7s\n", "median microseconds", entry_counts[0], entry_counts[1], "ratio");
    const bool first_scales = report("opening and one hit", first);
    return report("a later hit", later) && first_scales ? 0 : 1;
}
