/* Short forms of SQLite calls, and records to and from rows. */
#include "store/connection.h"

#include "base/util.h"

#include <string.h>

enum { COLUMN_KEY, COLUMN_VERSION, COLUMN_REGISTERS, COLUMN_TEXTS, COLUMN_CODE = 10, COLUMN_CHECKSUM };

int km_sql_exec(sqlite3 *db, const char *sql) {
    return sqlite3_exec(db, sql, NULL, NULL, NULL);
}

int km_sql_finish(sqlite3_stmt *statement, int result) {
    sqlite3_finalize(statement);
    return result == SQLITE_ROW || result == SQLITE_DONE ? SQLITE_OK : result;
}

int km_sql_integer(sqlite3 *db, const char *sql, int64_t parameter, int64_t *result) {
    sqlite3_stmt *statement;
    KM_SQL_TRY(sqlite3_prepare_v2(db, sql, -1, &statement, NULL));
    if (sqlite3_bind_parameter_count(statement) > 0)
        sqlite3_bind_int64(statement, 1, parameter);
    const int step = sqlite3_step(statement);
    if (step == SQLITE_ROW && result)
        *result = sqlite3_column_int64(statement, 0);
    return km_sql_finish(statement, step);
}

const char *km_sql_text(sqlite3_stmt *row, int column) {
    const unsigned char *text = sqlite3_column_text(row, column);
    return text ? (const char *)text : "";
}

bool km_sql_equals(sqlite3_stmt *row, int column, const km_key *key) {
    const void *bytes = sqlite3_column_blob(row, column);
    return bytes && sqlite3_column_bytes(row, column) == sizeof *key && memcmp(bytes, key, sizeof *key) == 0;
}

bool km_sql_read_record(sqlite3_stmt *row, km_record *record, km_buffer *sealed) {
    *record = (km_record){.compiler_version = sqlite3_column_int(row, COLUMN_VERSION),
                          .registers = sqlite3_column_int(row, COLUMN_REGISTERS)};
    const void *key = sqlite3_column_blob(row, COLUMN_KEY);
    if (key && sqlite3_column_bytes(row, COLUMN_KEY) == sizeof record->key)
        memcpy(&record->key, key, sizeof record->key);
    const char **texts[] = KM_RECORD_TEXTS(&record->);
    for (size_t i = 0; i < KM_COUNT(texts); i++)
        *texts[i] = km_sql_text(row, COLUMN_TEXTS + (int)i);
    record->code = sqlite3_column_blob(row, COLUMN_CODE);
    record->code_size = record->code ? (size_t)sqlite3_column_bytes(row, COLUMN_CODE) : 0;

    km_record_seal(record, sealed);
    return !sealed->failed && km_sql_equals(row, COLUMN_CHECKSUM, (const km_key *)sealed->data);
}

int km_sql_insert_record(sqlite3 *db, const km_record *record) {
    sqlite3_stmt *insert;
    KM_SQL_TRY(sqlite3_prepare_v2(
        db, "INSERT INTO kernels (" KM_RECORD_COLUMNS ") VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", -1,
        &insert, NULL));
    km_buffer sealed = {0};
    km_record_seal(record, &sealed);

    /* Parameters count from one. */
    sqlite3_bind_blob(insert, 1 + COLUMN_KEY, &record->key, sizeof record->key, SQLITE_STATIC);
    sqlite3_bind_int(insert, 1 + COLUMN_VERSION, record->compiler_version);
    sqlite3_bind_int(insert, 1 + COLUMN_REGISTERS, record->registers);
    const char *texts[] = KM_RECORD_TEXTS(record->);
    for (size_t i = 0; i < KM_COUNT(texts); i++)
        sqlite3_bind_text(insert, 1 + COLUMN_TEXTS + (int)i, texts[i], -1, SQLITE_STATIC);
    sqlite3_bind_blob64(insert, 1 + COLUMN_CODE, record->code, record->code_size, SQLITE_STATIC);
    sqlite3_bind_blob(insert, 1 + COLUMN_CHECKSUM, sealed.data, sizeof(km_key), SQLITE_STATIC);

    int result = SQLITE_NOMEM;
    if (sealed.size > (size_t)sqlite3_limit(db, SQLITE_LIMIT_LENGTH, -1))
        result = SQLITE_TOOBIG;
    else if (!sealed.failed)
        result = sqlite3_step(insert);
    result = km_sql_finish(insert, result);
    km_buffer_free(&sealed);
    return result;
}

bool km_sql_seen_is_intact(sqlite3_stmt *row) {
    const char *entry = km_sql_text(row, 0);
    const km_key checksum = km_checksum(entry, strlen(entry));
    return km_sql_equals(row, 1, &checksum);
}

int km_sql_size(sqlite3 *db, int64_t *bytes) {
    int64_t pages = 0, unused = 0, page_bytes = 0;
    KM_SQL_TRY(km_sql_integer(db, "PRAGMA page_count", 0, &pages));
    KM_SQL_TRY(km_sql_integer(db, "PRAGMA freelist_count", 0, &unused));
    KM_SQL_TRY(km_sql_integer(db, "PRAGMA page_size", 0, &page_bytes));
    *bytes = (pages - unused) * page_bytes;
    return SQLITE_OK;
}
