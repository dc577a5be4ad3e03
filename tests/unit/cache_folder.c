/* Where the cache goes, which folders are trusted, and the settings. */
#include "unit/cache_support.h"

#include "store/lock.h"

#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NOBODY = 65534, NFS = 0x6969 };

/* Stands in for the C library's, so that a folder named "nfs" is on a network file system. */
int statfs(const char *file, struct statfs *buf) {
    const int result = (int)syscall(SYS_statfs, file, buf);
    if (result == 0 && strstr(file, "kmint-test-") && strstr(file, "/nfs"))
        buf->f_type = NFS;
    return result;
}

static unsigned mode_of(const char *name) {
    struct stat status;
    return stat(km_test_path(name).text, &status) == 0 ? status.st_mode & 0777 : 0;
}

static km_jit *open_default(void) {
    km_settings settings = km_cache_settings("unused");
    settings.cache = NULL;
    return km_jit_of(settings);
}

/* Two compiles that are not stored, one line between them, and a warm that fails. */
static void assert_works_without_cache(km_jit *jit, const char *reason) {
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_note_seen(jit, "{}");
    km_assert_one_warning(reason);
    KM_ASSERT_FAILS(km_warm_tiny(jit, 0).status, KMINT_ERROR_CACHE, reason);
    km_jit_close(jit);
}

Test(cache_folder, the_default_is_private_whatever_the_umask) {
    umask(0);
    setenv("HOME", km_test_path("home").text, 1);
    setenv("XDG_CACHE_HOME", "relative/paths/are/ignored", 1);
    km_jit *jit = open_default();
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_close(jit);
    cr_assert_eq(mode_of("home/.cache/kmint"), 0700);
    cr_assert_eq(mode_of("home/.cache/kmint/kernels.db"), 0600);
    cr_assert_eq(mode_of("home/.cache/kmint/kernels.lock"), 0600);

    setenv("XDG_CACHE_HOME", km_test_path("xdg").text, 1);
    jit = open_default();
    const km_path expected = km_test_path("xdg/kmint");
    cr_assert_str_eq(km_store_name(jit->cache), expected.text);
    km_jit_close(jit);
}

Test(cache_folder, no_home_costs_a_compile) {
    unsetenv("HOME");
    unsetenv("XDG_CACHE_HOME");
    assert_works_without_cache(open_default(), "HOME is not set");
}

Test(cache_folder, a_file_in_place_of_the_folder_costs_a_compile) {
    km_write_bytes(km_test_path("file").text, "x", 1);
    assert_works_without_cache(km_jit_of(km_cache_settings("file")), "a cache is a folder");
}

static void fill_cache(void) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_close(jit);
}

Test(cache_folder, one_that_anyone_may_write_is_not_used) {
    fill_cache();
    cr_assert_eq(chmod(km_test_path("cache").text, 01777), 0);
    assert_works_without_cache(km_jit_of(km_cache_settings("cache")), "other users may write");
    cr_assert(chmod(km_test_path("cache").text, 0755) == 0 &&
              chmod(km_test_path("cache/kernels.db").text, 0666) == 0);
    assert_works_without_cache(km_jit_of(km_cache_settings("cache")), "kernels.db (mode 666)");
}

Test(cache_folder, another_users_is_not_used) {
    fill_cache();
    const km_folder folder = {0};
    struct stat status;
    cr_assert_eq(stat(km_test_path("cache").text, &status), 0);
    KM_ASSERT_OK(km_folder_trust(&folder, km_test_folder(), &status, false));
    status.st_uid = geteuid() + 1;
    KM_ASSERT_FAILS(km_folder_trust(&folder, km_test_folder(), &status, false), KMINT_ERROR_CACHE,
                    "belongs to user");
    if (geteuid() == 0 && chown(km_test_path("cache").text, NOBODY, NOBODY) == 0)
        assert_works_without_cache(km_jit_of(km_cache_settings("cache")), "belongs to user 65534");
}

static void give_cache_to(uid_t user, gid_t group, mode_t folder_mode) {
    const char *names[] = {"cache", "cache/kernels.db", "cache/kernels.lock"};
    for (size_t i = 0; i < 3; i++)
        cr_assert(chown(km_test_path(names[i]).text, user, group) == 0 &&
                  chmod(km_test_path(names[i]).text, i == 0 ? folder_mode : folder_mode & 0666) == 0);
}

Test(cache_folder, one_that_a_group_of_the_process_may_write_is_used) {
    enum { FS_GROUP = 2000, OTHER_GROUP = 3000, BUILDER = 1001 };
    if (geteuid() != 0)
        cr_skip_test("only root can take on other users and groups");
    const struct {
        uid_t owner;
        gid_t group, primary_group;
        mode_t mode;
        const char *refusal;
    } cases[] = {
        {NOBODY, FS_GROUP, NOBODY, 02770, NULL}, /* Kubernetes' fsGroup, at a pod's second start */
        {0, 0, 0, 0770, NULL},                   /* OpenShift: root:0 with g=u, run as any user in group 0 */
        {BUILDER, 0, 0, 0770, NULL},
        {NOBODY, OTHER_GROUP, NOBODY, 0770, "other users may write"},
        {BUILDER, FS_GROUP, NOBODY, 0750, "belongs to user 1001"},
        {NOBODY, FS_GROUP, NOBODY, 02777, "other users may write"},
    };
    fill_cache();
    cr_assert(chmod(km_test_folder(), 0755) == 0 && setgroups(1, &(gid_t){FS_GROUP}) == 0);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        give_cache_to(cases[i].owner, cases[i].group, cases[i].mode);
        cr_assert(setegid(cases[i].primary_group) == 0 && setresuid(NOBODY, NOBODY, 0) == 0);
        km_jit *jit = km_jit_of(km_cache_settings("cache"));
        const km_record record = km_made_up_record(0, 100);
        const km_outcome outcome = km_store_put(jit->cache, &record, false);
        cr_assert(cases[i].refusal ? outcome == KM_UNAVAILABLE && strstr(kmint_last_error(), cases[i].refusal)
                                   : outcome == KM_DONE && km_fetch_tiny(jit, 0).origin == KM_FROM_CACHE,
                  "case %zu: %s", i, kmint_last_error());
        km_jit_close(jit);
        cr_assert_eq(setresuid(0, 0, 0), 0);
    }
}

Test(cache_folder, every_member_of_a_volumes_group_shares_the_cache_in_it) {
    enum { GROUP = 2000, FIRST_USER = 1001 };
    if (geteuid() != 0)
        cr_skip_test("only root can take on other users and groups");
    umask(077);
    cr_assert(chown(km_test_folder(), 0, GROUP) == 0 && chmod(km_test_folder(), 02770) == 0 &&
              setgroups(1, &(gid_t){GROUP}) == 0);
    const char *folders[] = {".", "new/folder"};
    for (int i = 0; i < 4; i++) {
        const uid_t user = FIRST_USER + (uid_t)i % 2;
        cr_assert(setegid(user) == 0 && setresuid(user, user, 0) == 0);
        km_jit *jit = km_jit_of(km_cache_settings(folders[i / 2]));
        const km_record record = km_made_up_record(i % 2, 100);
        cr_assert_eq(km_store_put(jit->cache, &record, false), KM_DONE, "case %d: %s", i, kmint_last_error());
        cr_assert_eq(km_find_made_up(jit->cache, 0), KM_DONE);
        km_lock lock;
        cr_assert(km_lock_acquire(km_store_name(jit->cache), record.key, 0, &lock) && lock.file >= 0);
        km_lock_release(&lock);
        km_jit_close(jit);
        cr_assert_eq(setresuid(0, 0, 0), 0);
    }
    cr_assert(mode_of("new/folder") == 0770 && mode_of("new/folder/kernels.db") == 0660);
}

Test(cache_folder, a_temporary_folder_that_another_member_of_the_group_made_is_not_used) {
    const struct stat status = {.st_uid = geteuid() + 1, .st_gid = getegid(), .st_mode = 0770};
    KM_ASSERT_OK(km_folder_trust(&(km_folder){0}, km_test_folder(), &status, false));
    KM_ASSERT_FAILS(km_folder_trust(&(km_folder){.diverted = true}, km_test_folder(), &status, false),
                    KMINT_ERROR_CACHE, "belongs to user");
}

/* Root may write whatever the modes say, so a test that runs as root becomes another user for a while. */
static void set_read_only(bool read_only) {
    static bool was_root;
    if (!read_only && was_root)
        cr_assert_eq(setresuid(0, 0, 0), 0);
    cr_assert_eq(chmod(km_test_path("cache/kernels.db").text, read_only ? 0444 : 0600), 0);
    cr_assert_eq(chmod(km_test_path("cache").text, read_only ? 0555 : 0700), 0);
    cr_assert_eq(chmod(km_test_folder(), read_only ? 0555 : 0700), 0);
    was_root = geteuid() == 0;
    if (read_only && was_root)
        cr_assert_eq(setresuid(NOBODY, NOBODY, 0), 0);
}

Test(cache_folder, a_read_only_image_serves_its_cache_and_its_packs) {
    umask(077);
    const km_path pack = km_bake_tiny_pack("image.pack", 2);
    fill_cache();
    set_read_only(true);

    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    KM_ASSERT_FROM(km_warm_tiny(jit, 0), KM_FROM_CACHE);
    cr_assert_eq(km_store_heal(jit->cache), KM_UNAVAILABLE);
    cr_assert_eq(km_warning_count(), 0, "%s", km_warnings());
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 2), KM_FROM_COMPILER);
    km_assert_one_warning("read-only");
    km_jit_close(jit);

    assert_works_without_cache(km_jit_of(km_cache_settings("new")), "Permission denied");
    km_forget_warnings();

    km_settings settings = km_cache_settings("new");
    settings.packs = pack.text;
    jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_PACK);
    km_jit_note_seen(jit, "{}");
    km_jit_close(jit);
    cr_assert_eq(km_warning_count(), 0, "%s", km_warnings());
    set_read_only(false);
}

Test(cache_folder, on_a_network_file_system_the_cache_stays_on_the_node) {
    cr_assert(mkdir(km_test_path("nfs").text, 0700) == 0 && mkdir(km_test_path("node").text, 0700) == 0);
    setenv("XDG_CACHE_HOME", km_test_path("nfs/caches").text, 1);
    setenv("TMPDIR", km_test_path("node").text, 1);
    km_jit *jit = open_default();
    KM_ASSERT_FROM(km_warm_tiny(jit, 0), KM_FROM_COMPILER);
    km_path on_node;
    snprintf(on_node.text, sizeof on_node.text, "%s", km_store_name(jit->cache));
    cr_assert(strstr(on_node.text, "/node/kmint-"));
    km_jit_close(jit);

    jit = km_jit_of(km_cache_settings("nfs/named"));
    km_assert_one_warning("nfs/named is on a network file system");
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    km_jit_close(jit);
    cr_assert_eq(rmdir(km_test_path("nfs").text), 0, "something was written there");

    cr_assert_eq(mkdir(km_test_path("nfs").text, 0700), 0);
    cr_assert_eq(rename(on_node.text, km_test_path("elsewhere").text), 0);
    cr_assert_eq(symlink(km_test_path("elsewhere").text, on_node.text), 0);
    km_forget_warnings();
    assert_works_without_cache(open_default(), "symbolic link");
}

Test(cache_folder, a_cache_removed_while_in_use_comes_back) {
    km_jit *jit = km_jit_of(km_cache_settings("cache"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert_eq(rename(km_test_path("cache").text, km_test_path("bin").text), 0);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_CACHE);
    cr_assert(mode_of("cache/kernels.db") == 0600 && km_warning_count() == 0);
    km_jit_close(jit);
}

Test(cache_folder, a_missing_pack_costs_one_line) {
    km_buffer packs = {0};
    km_buffer_printf(&packs, ":%s::%s:", km_test_path("absent.pack").text,
                     km_bake_tiny_pack("a b%20?.pack", 2).text);
    km_settings settings = km_cache_settings("cache");
    settings.packs = packs.data;
    km_jit *jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_PACK);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_PACK);
    km_assert_one_warning("absent.pack: No such file");
    km_jit_close(jit);
    km_buffer_free(&packs);
}

Test(cache_folder, a_pack_copied_over_while_in_use_is_read_afresh) {
    const km_path pack = km_bake_tiny_pack("live.pack", 1);
    km_buffer larger = km_read_bytes(km_bake_tiny_pack("larger.pack", 2).text);
    km_settings settings = km_cache_settings("cache");
    settings.packs = pack.text;
    km_jit *jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_PACK);
    usleep(20000); /* a tick of the file system's clock */
    km_write_bytes(pack.text, larger.data, larger.size);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_PACK);
    km_jit_close(jit);
    km_buffer_free(&larger);
}

Test(cache_folder, sizes_are_read_as_people_type_them) {
    const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {{"4096", 4096},   {"500M", 500 << 20}, {"1.5 GiB", 3 << 29}, {"2gb", 2000000000},
                 {"1Gi", 1 << 30}, {" 64k ", 64 << 10}, {"100B", 100}};
    uint64_t bytes;
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        KM_ASSERT_OK(km_parse_bytes("size", sizes[i].text, &bytes));
        cr_assert_eq(bytes, sizes[i].bytes, "%s", sizes[i].text);
    }
    const char *wrong[] = {"", "-1", "G", "1,5G", "2 gigs", "1e9", "99999999999T"};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        KM_ASSERT_FAILS(km_parse_bytes("size", wrong[i], &bytes), KMINT_ERROR_INVALID, "such as 500M");
}

Test(cache_folder, options_come_before_the_environment_and_slips_are_refused) {
    km_settings settings;
    unsetenv("KMINT_CACHE_SIZE");
    setenv("KMINT_COMPILE", "Never", 1);
    setenv("KMINT_LOG", "", 1);
    KM_ASSERT_OK(km_settings_read(NULL, &settings));
    cr_assert(!settings.may_compile && settings.logger.level == KMINT_LOG_WARNING);
    cr_assert_eq(settings.cache_bytes, UINT64_C(2) << 30);
    KM_ASSERT_OK(km_settings_read(&(kmint_options){.compile = KMINT_COMPILE_ON_MISS}, &settings));
    cr_assert(settings.may_compile);

    const struct {
        const char *text;
        kmint_log_level level;
    } levels[] = {{"warn", KMINT_LOG_WARNING},
                  {"WARN", KMINT_LOG_WARNING},
                  {"error", KMINT_LOG_OFF},
                  {" info\r", KMINT_LOG_INFO}};
    for (size_t i = 0; i < sizeof levels / sizeof *levels; i++) {
        setenv("KMINT_LOG", levels[i].text, 1);
        KM_ASSERT_OK(km_settings_read(NULL, &settings));
        cr_assert_eq(settings.logger.level, levels[i].level, "%s", levels[i].text);
    }
    setenv("KMINT_LOG", "info debug", 1);
    KM_ASSERT_FAILS(km_settings_read(NULL, &settings), KMINT_ERROR_INVALID, "off, warning, info or debug");
    unsetenv("KMINT_LOG");

    setenv("KMINT_CACHE_SIZE", "0", 1);
    KM_ASSERT_FAILS(km_settings_read(NULL, &settings), KMINT_ERROR_INVALID, "more than zero");
    setenv("KMINT_COMPILE", "nevr", 1);
    KM_ASSERT_FAILS(km_settings_read(NULL, &settings), KMINT_ERROR_INVALID,
                    "\"nevr\"; it must be on-miss, never or ahead");
}
