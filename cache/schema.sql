-- Format 1 of a kmint cache. A pack is the same database with rows in `kernels` alone.
--
-- A later release may add tables, indexes and columns with defaults, and keep the number. Any other change
-- takes a new number, and goes into a new file that is renamed into place.

PRAGMA application_id = 1802332532; -- "kmit"
PRAGMA user_version = 1;

CREATE TABLE kernels (
    id INTEGER PRIMARY KEY,
    key BLOB NOT NULL,                 -- XXH3-128 of all that the compiler saw
    compiler_version INTEGER NOT NULL, -- 1000 * major + 10 * minor
    registers INTEGER NOT NULL,        -- per thread; 0 if the compiler did not say
    compiler TEXT NOT NULL,            -- its exact build
    target TEXT NOT NULL,
    function TEXT NOT NULL,
    problem TEXT NOT NULL,             -- JSON: one of the problems that this code serves
    options TEXT NOT NULL,
    source TEXT NOT NULL,
    headers TEXT NOT NULL,
    code BLOB NOT NULL,
    checksum BLOB NOT NULL,            -- XXH3-128 of the columns from key to code
    UNIQUE (key, compiler)
);

-- Apart from `kernels`, so that noting a use does not rewrite the code.
CREATE TABLE uses (
    kernel INTEGER PRIMARY KEY,
    used_at INTEGER NOT NULL -- microseconds since 1970
);
CREATE INDEX uses_by_age ON uses (used_at);
CREATE TRIGGER forget_use AFTER DELETE ON kernels BEGIN
    DELETE FROM uses WHERE kernel = old.id;
END;

-- The manifest entries that calls have needed.
CREATE TABLE seen (
    entry TEXT PRIMARY KEY,
    checksum BLOB NOT NULL -- XXH3-128 of the entry
) WITHOUT ROWID;

CREATE TABLE counters (
    name TEXT PRIMARY KEY,
    value INTEGER NOT NULL
) WITHOUT ROWID;
