/* Look-ups and listings. Every record is checked against its checksum as it is read. */
#include "store/connection.h"

#include "base/error.h"
#include "base/util.h"

#include <string.h>

typedef struct search {
    const km_query *query;
    km_buffer *sealed;
    km_outcome outcome;
} search;

static int find(km_store *store, void *user) {
    search *wanted = user;
    sqlite3_stmt *rows;
    /* The order is the index's own, which puts the later builds of a compiler first. */
    KM_SQL_TRY(sqlite3_prepare_v2(
        store->db, "SELECT " KM_RECORD_COLUMNS ", id FROM kernels WHERE key = ? ORDER BY compiler DESC", -1,
        &rows, NULL));
    sqlite3_bind_blob(rows, 1, &wanted->query->key, sizeof(km_key), SQLITE_STATIC);
    int step;
    while ((step = sqlite3_step(rows)) == SQLITE_ROW) {
        km_record record;
        const bool intact = km_sql_read_record(rows, &record, wanted->sealed);
        if (wanted->sealed->failed)
            return km_sql_finish(rows, SQLITE_NOMEM);
        const km_outcome outcome = intact ? km_query_judge(wanted->query, &record) : KM_DAMAGED;
        if (outcome == KM_DONE || outcome > wanted->outcome)
            wanted->outcome = outcome;
        if (outcome != KM_DONE)
            continue;
        const km_use use = {sqlite3_column_int64(rows, KM_RECORD_COLUMN_COUNT), km_wall_clock()};
        if (store->options.mode == KM_STORE_USE)
            km_buffer_append(&store->uses, &use, sizeof use);
        break;
    }
    return km_sql_finish(rows, step);
}

km_outcome km_store_find(km_store *store, const km_query *query, km_buffer *sealed, km_record *record) {
    search wanted = {query, sealed, KM_ABSENT};
    const km_outcome outcome = km_store_run(store, KM_READ, find, &wanted);
    if (outcome != KM_DONE)
        return outcome;
    if (wanted.outcome == KM_DONE && !km_record_unseal(sealed->data, sealed->size, record))
        wanted.outcome = KM_DAMAGED;
    if (wanted.outcome == KM_DAMAGED)
        km_set_error("kernel %s in %s fails its checksum", km_key_format(query->key).hex,
                     km_store_name(store));
    return wanted.outcome;
}

typedef struct listing {
    char prefix[sizeof(km_key_text) + 1];
    km_buffer ids;
    size_t next;
    bool found; /* the row at `next` was still there; `row` then points into `sealed` */
    km_row row;
    km_buffer sealed;
} listing;

static int list_ids(km_store *store, void *user) {
    listing *list = user;
    sqlite3_stmt *rows;
    KM_SQL_TRY(sqlite3_prepare_v2(
        store->db,
        "SELECT id FROM kernels WHERE substr(hex(key), 1, length(?1)) = upper(?1) ORDER BY key, compiler", -1,
        &rows, NULL));
    sqlite3_bind_text(rows, 1, list->prefix, -1, SQLITE_STATIC);
    int step;
    while ((step = sqlite3_step(rows)) == SQLITE_ROW) {
        const int64_t id = sqlite3_column_int64(rows, 0);
        km_buffer_append(&list->ids, &id, sizeof id);
    }
    return km_sql_finish(rows, list->ids.failed ? SQLITE_NOMEM : step);
}

static int copy_next(km_store *store, void *user) {
    listing *list = user;
    sqlite3_stmt *found;
    KM_SQL_TRY(sqlite3_prepare_v2(store->db,
                                  "SELECT " KM_RECORD_COLUMNS
                                  ", used_at FROM kernels LEFT JOIN uses ON kernel = id WHERE id = ?",
                                  -1, &found, NULL));
    sqlite3_bind_int64(found, 1, ((const int64_t *)list->ids.data)[list->next]);
    const int step = sqlite3_step(found);
    list->found = step == SQLITE_ROW;
    if (!list->found)
        return km_sql_finish(found, step);
    km_row *row = &list->row;
    row->used_at = sqlite3_column_int64(found, KM_RECORD_COLUMN_COUNT);
    row->intact = km_sql_read_record(found, &row->record, &list->sealed);
    const bool copied =
        !list->sealed.failed && km_record_unseal(list->sealed.data, list->sealed.size, &row->record);
    return km_sql_finish(found, copied ? step : SQLITE_NOMEM);
}

/* Each row is a read of its own, which ends before the row is visited. So neither a long listing nor a
 * visitor that blocks on a full pipe keeps writers out. */
km_outcome km_store_each(km_store *store, const char *key_prefix, km_row_visitor visit, void *user) {
    listing list = {0};
    snprintf(list.prefix, sizeof list.prefix, "%s", key_prefix);
    km_outcome outcome = km_store_run(store, KM_READ, list_ids, &list);
    for (; outcome == KM_DONE && list.next < list.ids.size / sizeof(int64_t); list.next++) {
        outcome = km_store_run(store, KM_READ, copy_next, &list);
        if (outcome == KM_DONE && list.found)
            visit(&list.row, user);
    }
    km_buffer_free(&list.ids);
    km_buffer_free(&list.sealed);
    return outcome;
}

typedef struct seen_listing {
    km_buffer entries; /* each ends in a NUL */
    int damaged;
} seen_listing;

static int list_seen(km_store *store, void *user) {
    seen_listing *list = user;
    sqlite3_stmt *rows;
    KM_SQL_TRY(
        sqlite3_prepare_v2(store->db, "SELECT entry, checksum FROM seen ORDER BY entry", -1, &rows, NULL));
    int step;
    while ((step = sqlite3_step(rows)) == SQLITE_ROW) {
        if (km_sql_seen_is_intact(rows))
            km_buffer_printf(&list->entries, "%s%c", km_sql_text(rows, 0), '\0');
        else
            list->damaged++;
    }
    return km_sql_finish(rows, list->entries.failed ? SQLITE_NOMEM : step);
}

km_outcome km_store_each_seen(km_store *store, km_text_visitor visit, void *user) {
    seen_listing list = {0};
    const km_outcome outcome = km_store_run(store, KM_READ, list_seen, &list);
    for (size_t at = 0; visit && at < list.entries.size; at += strlen(list.entries.data + at) + 1)
        visit(list.entries.data + at, user);
    km_buffer_free(&list.entries);
    if (outcome != KM_DONE || list.damaged == 0)
        return outcome;
    km_set_error("recorded problems in %s fail their checksums (%d); kmint prune removes them",
                 km_store_name(store), list.damaged);
    return KM_DAMAGED;
}

static int check_structure(km_store *store, void *user) {
    (void)user;
    /* integrity_check misses a damaged table or column name, so compile a statement that uses each name. */
    KM_SQL_TRY(km_sql_exec(
        store->db, "EXPLAIN SELECT " KM_RECORD_COLUMNS ", id, kernel, used_at FROM kernels, uses;"
                   "EXPLAIN DELETE FROM kernels;"
                   "EXPLAIN INSERT INTO seen (entry, checksum) VALUES (0, 0);"
                   "EXPLAIN INSERT INTO counters (name, value) VALUES (0, 0) ON CONFLICT (name) DO NOTHING"));
    sqlite3_stmt *report;
    KM_SQL_TRY(sqlite3_prepare_v2(store->db, "PRAGMA integrity_check(1)", -1, &report, NULL));
    const int step = sqlite3_step(report);
    const bool sound = step != SQLITE_ROW || strcmp(km_sql_text(report, 0), "ok") == 0;
    return km_sql_finish(report, sound ? step : SQLITE_CORRUPT);
}

km_outcome km_store_check_structure(km_store *store) {
    return km_store_run(store, KM_READ, check_structure, NULL);
}

km_outcome km_store_total(km_store *store, km_store_totals *totals) {
    *totals = (km_store_totals){0};
    const km_outcome outcome = km_store_run(store, KM_READ, km_sql_total, totals);
    if (!store->is_pack)
        totals->counters[KM_STORE_FAILURES] += km_failures_read(&store->folder);
    return outcome;
}
