/* Damaged files and failing system calls end as misses, and warming heals. */
#include "unit/cache_support.h"

#include <errno.h>
#include <fcntl.h>
#include <sqlite3.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { KERNELS = 3, TRIALS = 1000 };

typedef struct fixture {
    km_path pack, database;
    km_key digests[KERNELS];
    km_buffer sound; /* the bytes of a cache that holds every kernel */
} fixture;

static km_jit *open_with_pack(const char *pack) {
    km_settings settings = km_cache_settings("cache");
    settings.packs = pack;
    settings.may_compile = false;
    settings.deadlines.busy = 0.002;
    return km_jit_of(settings);
}

/* Warming copies from the pack, which spares each trial its compiles. */
static void set_up(fixture *known) {
    known->pack = km_bake_tiny_pack("all.pack", KERNELS);
    known->database = km_test_path("cache/kernels.db");
    km_jit *jit = open_with_pack(known->pack.text);
    for (int i = 0; i < KERNELS; i++)
        known->digests[i] = km_warm_tiny(jit, i).digest;
    km_jit_close(jit);
    known->sound = km_read_bytes(known->database.text);
}

/* The number of kernels that missed. Any other outcome than a miss or the right code fails the test. */
static int count_misses(const fixture *known, const char *pack, int trial) {
    km_jit *jit = open_with_pack(pack);
    int misses = 0;
    for (int i = 0; i < KERNELS; i++) {
        const km_fetched fetched = km_fetch_tiny(jit, i);
        if (fetched.status == KMINT_ERROR_NOT_CACHED)
            misses++;
        else if (fetched.status != KMINT_OK ||
                 memcmp(&fetched.digest, &known->digests[i], sizeof(km_key)) != 0)
            cr_assert_fail("trial %d: kernel %d gave status %d or wrong code", trial, i, fetched.status);
    }
    km_jit_close(jit);
    return misses;
}

static void count_damaged(const km_row *row, void *count) {
    *(int *)count += !row->intact;
}

static void assert_warming_heals(const fixture *known, int trial) {
    km_jit *jit = open_with_pack(known->pack.text);
    for (int i = 0; i < KERNELS; i++)
        if (km_warm_tiny(jit, i).status != KMINT_OK)
            cr_assert_fail("trial %d: warming failed: %s", trial, kmint_last_error());
    /* Damage that warming overlooked would show when these reach the other tables. */
    const km_record extra = km_made_up_record(0, 100);
    km_store_put(jit->cache, &extra, false);
    km_jit_note_seen(jit, "{}");
    int damaged = 0;
    const bool sound = km_store_check_structure(jit->cache) == KM_DONE &&
                       km_store_each(jit->cache, "", count_damaged, &damaged) == KM_DONE && damaged == 0;
    km_jit_close(jit);
    if (!sound || count_misses(known, "", trial) != 0)
        cr_assert_fail("trial %d: not healed: %s\n%s", trial, kmint_last_error(), km_warnings());
    km_forget_warnings();
    unlink(km_test_path("cache/kernels-v1.db").text); /* made when a flip hits the format or the ID */
}

/* Most of a small file is unused, so flips aim at the header and at bytes that are not zero. */
static void write_damaged(const char *path, km_buffer *sound, int trial, unsigned *seed) {
    size_t at = (size_t)rand_r(seed) % (trial % 10 == 1 ? 120 : sound->size);
    while (trial % 10 > 2 && sound->data[at] == 0)
        at = (size_t)rand_r(seed) % sound->size;
    unsigned char *byte = (unsigned char *)&sound->data[at];
    const unsigned char bit = (unsigned char)(trial % 10 == 0 ? 0 : 1 << rand_r(seed) % 8);
    *byte ^= bit;
    unlink(path);
    km_write_bytes(path, sound->data, bit ? sound->size : at);
    *byte ^= bit;
}

Test(cache_damage, a_thousand_flips_and_truncations_give_no_wrong_code_and_heal) {
    fixture known;
    set_up(&known);
    unsigned seed = 1;
    int noticed = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        unsigned same_seed = seed;
        write_damaged(known.database.text, &known.sound, trial, &seed);
        noticed += count_misses(&known, "", trial) > 0;
        /* Those calls may have set the file aside. Warming must cope when it comes first, too. */
        if (trial / 10 % 2)
            write_damaged(known.database.text, &known.sound, trial, &same_seed);
        assert_warming_heals(&known, trial);
    }
    cr_assert_gt(noticed, TRIALS / 3, "too little of the damage was where it matters");
    cr_log_info("%d of %d trials made a kernel miss", noticed, TRIALS);
    km_buffer_free(&known.sound);
}

Test(cache_damage, warming_heals_every_byte_of_the_header) {
    fixture known;
    set_up(&known);
    for (int at = 0; at < 100; at++) {
        known.sound.data[at] ^= 4;
        unlink(known.database.text);
        km_write_bytes(known.database.text, known.sound.data, known.sound.size);
        known.sound.data[at] ^= 4;
        assert_warming_heals(&known, at);
    }
    km_buffer_free(&known.sound);
}

Test(cache_damage, a_damaged_pack_gives_no_wrong_code) {
    fixture known;
    set_up(&known);
    unlink(known.database.text);
    km_buffer pack = km_read_bytes(known.pack.text);
    unsigned seed = 2;
    int noticed = 0;
    for (int trial = 0; trial < 200; trial++) {
        write_damaged(known.pack.text, &pack, trial, &seed);
        noticed += count_misses(&known, known.pack.text, trial) > 0;
    }
    cr_assert_gt(noticed, 60);
    km_buffer_free(&pack);
    km_buffer_free(&known.sound);
}

Test(cache_damage, a_bad_row_costs_one_compile_and_one_line) {
    const char *edits[] = {
        "UPDATE kernels SET code = zeroblob(length(code)) WHERE id = (SELECT max(id) FROM kernels)",
        "UPDATE kernels SET code = substr(code, 1, 100) WHERE id = (SELECT max(id) FROM kernels)",
        /* Sound code and its checksum, under another kernel's key. */
        ("UPDATE kernels SET (source, code, checksum) = (SELECT source, code, checksum FROM kernels WHERE id "
         "= 1) "
         "WHERE id > 1"),
    };
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);
    km_jit_close(jit);
    for (size_t i = 0; i < 3; i++) {
        km_run_sql(km_test_path("cache/kernels.db").text, edits[i]);
        jit = km_jit_of(km_cache_settings("cache"));
        KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);
        km_assert_one_warning("fails its checksum");
        KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_CACHE);
        KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
        cr_assert_eq(km_stats_of(jit).misses_damaged, 1);
        km_jit_close(jit);
    }
}

/* SQLite's system calls of one kind fail with `error` once `calls_left` of them have succeeded. */
static struct {
    enum { READS, WRITES, LOCKS, NOTHING } kind;
    int error, calls_left, failures;
} fault = {.kind = NOTHING};

static bool has_ofd_locks = true;

static bool fails(unsigned kind) {
    if (kind != fault.kind || fault.calls_left-- > 0)
        return false;
    fault.failures++;
    errno = fault.error;
    return true;
}

static ssize_t failing_read(int file, void *bytes, size_t size, off_t offset) {
    return fails(READS) ? -1 : pread(file, bytes, size, offset);
}

static ssize_t failing_write(int file, const void *bytes, size_t size, off_t offset) {
    return fails(WRITES) ? -1 : pwrite(file, bytes, size, offset);
}

/* Stands in for the C library's. The key locks, which use F_SETLK, are left working. */
int fcntl(int fd, int cmd, ...) {
    va_list arguments;
    va_start(arguments, cmd);
    struct flock *range = va_arg(arguments, struct flock *);
    va_end(arguments);
    if (!has_ofd_locks && (cmd == F_OFD_SETLK || cmd == F_OFD_GETLK)) {
        errno = EINVAL;
        return -1;
    }
    if (cmd == F_OFD_SETLK && range->l_type != F_UNLCK && fails(LOCKS))
        return -1;
    return (int)syscall(SYS_fcntl, fd, cmd, range);
}

static void install_faults(void) {
    sqlite3_vfs *system = sqlite3_vfs_find(NULL);
    system->xSetSystemCall(system, "pread", (sqlite3_syscall_ptr)failing_read);
    system->xSetSystemCall(system, "pread64", (sqlite3_syscall_ptr)failing_read);
    system->xSetSystemCall(system, "pwrite", (sqlite3_syscall_ptr)failing_write);
    system->xSetSystemCall(system, "pwrite64", (sqlite3_syscall_ptr)failing_write);
}

static const struct {
    unsigned kind;
    int error;
    const char *warning;
} faults[] = {{WRITES, ENOSPC, "disk is full"},
              {WRITES, EIO, "I/O error"},
              {READS, ETIMEDOUT, "I/O error"},
              {LOCKS, EAGAIN, "locked"}};

static void arm(size_t index, int calls) {
    fault.kind = faults[index].kind;
    fault.error = faults[index].error;
    fault.calls_left = calls;
    fault.failures = 0;
}

Test(cache_damage, a_call_survives_a_full_disk_io_errors_and_a_busy_database) {
    install_faults();
    for (size_t i = 0; i < 4; i++) {
        km_settings settings = km_cache_settings("cache");
        settings.deadlines.busy = 0.01;
        km_jit *jit = km_jit_of(settings);
        cr_assert_eq(km_store_create(jit->cache), KM_DONE);
        arm(i, 0);
        KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
        KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);
        km_assert_one_warning(faults[i].warning);
        cr_assert_eq(km_stats_of(jit).store_failures, 2);
        km_store_totals totals;
        if (i == 0)
            cr_assert(km_store_total(jit->cache, &totals) == KM_DONE &&
                      totals.counters[KM_STORE_FAILURES] == 2);
        KM_ASSERT_FAILS(km_warm_tiny(jit, 0).status, KMINT_ERROR_CACHE, faults[i].warning);
        fault.kind = NOTHING;
        km_jit_close(jit);
    }
}

Test(cache_damage, a_sector_that_cannot_be_read_counts_as_damage) {
    install_faults();
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    fault.kind = READS;
    fault.error = EIO;
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert(strstr(km_warnings(), "set aside"), "%s", km_warnings());
    fault.kind = NOTHING;
    cr_assert_eq(km_warm_tiny(jit, 0).status, KMINT_OK);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    km_jit_close(jit);
}

Test(cache_damage, an_error_at_every_system_call_ends_as_a_miss) {
    fixture known;
    set_up(&known);
    install_faults();
    const km_record record = km_made_up_record(0, 30000);
    for (size_t i = 0; i < 4; i++) {
        int calls = 0;
        do {
            unlink(known.database.text);
            km_write_bytes(known.database.text, known.sound.data, known.sound.size);
            arm(i, calls);
            km_jit *jit = open_with_pack("");
            const km_outcome stored = km_store_put(jit->cache, &record, false);
            count_misses(&known, "", calls);
            fault.kind = NOTHING;
            /* A passing fault loses nothing, and a write that reported success is there. */
            if (count_misses(&known, "", calls) != 0 ||
                (stored == KM_DONE && km_find_made_up(jit->cache, 0) != KM_DONE))
                cr_assert_fail("fault %zu after %d calls lost a kernel: %s", i, calls, km_warnings());
            km_jit_close(jit);
            km_forget_warnings();
            calls++;
        } while (fault.failures > 0);
        cr_assert_gt(calls, 10, "fault %zu was not injected", i);
    }
    km_buffer_free(&known.sound);
}

Test(cache_damage, a_sandbox_without_ofd_locks_still_has_a_cache) {
    has_ofd_locks = false;
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    km_jit_close(jit);
}
