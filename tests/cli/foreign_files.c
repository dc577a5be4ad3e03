/* No command replaces or removes a file that is not kmint's, or uses another folder than it was given. */
#include "base/util.h"
#include "store/store.h"
#include "support/program.h"
#include "support/test.h"

#include <sqlite3.h>
#include <stdio.h>
#include <string.h>

TestSuite(cli_foreign_files, .init = km_enter_scratch, .fini = km_leave_scratch);

static const char *first_key(void) {
    return km_report_text(succeeds("kmint ls --json"), "/entries/0/key");
}

static void make_foreign_database(const char *path, const char *journal_mode) {
    sqlite3 *db;
    cr_assert_eq(sqlite3_open(path, &db), SQLITE_OK);
    sqlite3_db_config(db, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    char *sql = sqlite3_mprintf("PRAGMA journal_mode = %s; CREATE TABLE kernels (name);", journal_mode);
    cr_assert_eq(sqlite3_exec(db, sql, NULL, NULL, NULL), SQLITE_OK);
    sqlite3_free(sql);
    sqlite3_close(db);
}

Test(cli_foreign_files, each_output_replaces_only_its_own_kind) {
    km_write_file("k.cu", "extern \"C\" __global__ void k() {}\n");
    km_write_file("m.json", "{\"problems\": [{\"op\": \"kernel\", \"name\": \"k\", \"file\": \"k.cu\"}]}");
    km_write_file("model.safetensors", "weights");
    km_write_file("pom.xml", "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<project/>\n");
    make_foreign_database("notes.db", "DELETE");
    succeeds("cp /bin/true program && ln -s k.cu link && kmint warm m.json --target h100 && cp "
             "cache/kernels.db backup");
    char show[64];
    snprintf(show, sizeof show, "show %s -o", first_key());
    const char *const writers[][2] = {{"pack m.json --target h100 -o", "k.pack"},
                                      {show, "k.cubin"},
                                      {"check m.json --target h100 --junit", "k.xml"}};
    for (size_t i = 0; i < KM_COUNT(writers); i++) /* a new file, that one again, and an empty one */
        succeeds(
            "w='%s'; kmint $w %s && kmint $w %s && : >empty && kmint $w empty && cmp empty %s && rm empty",
            writers[i][0], writers[i][1], writers[i][1], writers[i][1]);

#define STATE "cksum k.* m.json model.safetensors pom.xml notes.db program backup cache/kernels.db; ls -F"
    const char *before = succeeds(STATE)->out;
    const char *const files[] = {
        "k.cu", "m.json", "model.safetensors", "pom.xml", "notes.db",         "program",
        "link", "k.pack", "k.cubin",           "k.xml",   "cache/kernels.db", "backup"};
    for (size_t i = 0; i < KM_COUNT(writers); i++)
        for (size_t j = 0; j < KM_COUNT(files); j++)
            if (strcmp(files[j], writers[i][1]) != 0)
                km_assert_contains(km_exited(km_shell("kmint %s %s", writers[i][0], files[j]), 2)->err,
                                   files[j]);
    km_exited(km_shell("kmint %s k.pack k.pack", show), 2);
    cr_assert_str_eq(succeeds(STATE)->out, before);
}

Test(cli_foreign_files, pack_writes_through_a_link_and_over_a_truncated_pack) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("kmint pack m.json --target h100 -o good.pack && head -c 9000 good.pack >cut.pack");
    succeeds("ln -s cut.pack link && kmint pack m.json --target h100 -o link && test -L link");
    succeeds("cmp good.pack cut.pack");
    km_exited(km_shell("ln -s cache/kernels.db db && kmint pack m.json --target h100 -o db"), 2);
}

Test(cli_foreign_files, another_programs_database_stays_where_it_is) {
    km_write_tiny_manifest("m.json", 1);
    for (const char *const *mode = (const char *[]){"DELETE", "WAL", NULL}; *mode; mode++) {
        succeeds("rm -rf cache; mkdir cache");
        make_foreign_database("cache/kernels.db", *mode);
        make_foreign_database("cache/kernels.damaged", "DELETE");
#define THEIRS "cksum cache/kernels.db* cache/kernels.damaged"
        const char *before = succeeds(THEIRS)->out;
        km_assert_contains(km_exited(km_shell("kmint prune --all --cache cache"), 1)->err, "is not kmint's");
        km_assert_contains(km_exited(km_shell("kmint verify"), 1)->out, "is not kmint's");
        km_assert_contains(succeeds("kmint warm m.json --target h100")->err, "is not kmint's");
        succeeds("kmint check m.json --target h100");
        succeeds("truncate -s 9000 cache/kernels-v1.db && kmint warm m.json --target h100");
        cr_assert_eq(km_report_count(succeeds("kmint prune --all --json"), "/removed"), 1);
        cr_assert_str_eq(succeeds(THEIRS)->out, before);
    }
}

static void record_a_call(const char *folder, int columns) {
    char entry[64];
    snprintf(entry, sizeof entry, "{\"op\": \"argmax\", \"columns\": %d}", columns);
    km_store *cache = km_store_open_cache(&(km_store_options){.folder = folder, .cap_bytes = 1 << 20});
    cr_assert_eq(km_store_note_seen(cache, entry), KM_DONE);
    km_store_close(cache);
}

#define ON_NFS "export LD_PRELOAD=$PWD/preload.so ASAN_OPTIONS=verify_asan_link_order=0 TMPDIR=$PWD/node; "

Test(cli_foreign_files, a_cache_named_on_nfs_is_read_where_it_is_or_refused) {
    km_write_tiny_manifest("m.json", 1);
    succeeds("cc -shared -fPIC -o preload.so " KM_SOURCE_DIR "/tests/support/fake_nfs/statfs.c");
    succeeds("mkdir node && kmint warm m.json --target h100 --cache node/kmint-$(id -u)");
    record_a_call("nfs/node1", 1111);
#define CACHES "cksum node/*/kernels.db nfs/node1/*"
    const char *before = succeeds(CACHES)->out;

    km_assert_contains(succeeds(ON_NFS "kmint plan --seen nfs/node1")->out, "1111");
    km_assert_contains(succeeds(ON_NFS "kmint ls --cache nfs/node1")->out, "0 kernels in");
    cr_assert_eq(km_report_count(succeeds(ON_NFS "kmint stats --cache nfs/node1 --json"), "/seen"), 1);
    const char *const refused[] = {"kmint prune --all --cache nfs/node1",
                                   "KMINT_CACHE=nfs/node1 kmint prune --all",
                                   "kmint warm m.json --target h100 --cache nfs/node1",
                                   "KMINT_CACHE=nfs/node1 kmint warm m.json --target h100",
                                   "kmint pack m.json --target h100 -o a.pack --cache nfs/node1",
                                   "kmint check m.json --target h100 --cache nfs/node1",
                                   "kmint doctor --cache nfs/node1"};
    for (size_t i = 0; i < KM_COUNT(refused); i++)
        km_assert_contains(km_exited(km_shell(ON_NFS "%s", refused[i]), 1)->err, "network file system");
    cr_assert_str_eq(succeeds(CACHES)->out, before);

    /* With the variable, a command looks where calls do, and says so. */
    const km_run *run = succeeds(ON_NFS "KMINT_CACHE=nfs/node1 kmint check m.json --target h100");
    km_assert_contains(run->err, "nfs/node1 is on a network file system");
    succeeds(ON_NFS "KMINT_CACHE=nfs/node1 kmint pack m.json --target h100 -o nfs/a.pack");
}
