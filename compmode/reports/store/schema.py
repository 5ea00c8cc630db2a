"""Format 1 of the report file. Files in it must stay readable for good: docs/reports.md has the rules."""

from pathlib import Path

FILE_NAME = "report.sqlite"
APPLICATION_ID = 0x434D504D  # "CMPM"
FORMAT = 1
RANK_FOLDER = "rank-{}"  # inside the report's folder, and a whole report itself


def values_folder(report: Path, run: int) -> Path:
    """Of a run's recording."""
    return report / "values" / f"run-{run}"


TABLES = (
    """CREATE TABLE invocations (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        token TEXT NOT NULL UNIQUE,  -- what its processes know it by
        started REAL NOT NULL,       -- seconds since 1970, UTC
        command TEXT NOT NULL
    )""",
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        invocation INTEGER NOT NULL REFERENCES invocations,
        label TEXT NOT NULL,         -- the test's id under pytest
        host TEXT NOT NULL,
        pid INTEGER NOT NULL,
        rank INTEGER,                -- in a distributed job
        options TEXT NOT NULL,       -- JSON object
        versions TEXT NOT NULL,      -- JSON object
        started REAL NOT NULL,
        ended REAL,
        verdict TEXT NOT NULL DEFAULT 'unfinished',
        calls INTEGER NOT NULL DEFAULT 0,  -- its rows in the calls table
        checked INTEGER NOT NULL DEFAULT 0,
        unchecked INTEGER NOT NULL DEFAULT 0,
        local_failures INTEGER NOT NULL DEFAULT 0,
        global_failures INTEGER NOT NULL DEFAULT 0,
        last_op TEXT,                -- JSON: [call, op, module, step] of the last op begun
        summary TEXT NOT NULL DEFAULT ''
    )""",
    "CREATE INDEX runs_by_invocation ON runs (invocation, verdict)",
    """CREATE TABLE sites (          -- the calls of one op in one module that had one outcome
        id INTEGER PRIMARY KEY,
        run INTEGER NOT NULL REFERENCES runs,
        op TEXT NOT NULL,
        module TEXT NOT NULL,
        status TEXT NOT NULL,
        reason TEXT NOT NULL,
        calls INTEGER NOT NULL,
        first_call INTEGER NOT NULL,
        local_error REAL,            -- this and the next two: the largest among its calls
        drift REAL,
        step_size REAL,
        UNIQUE (run, op, module, status, reason)
    )""",
    """CREATE TABLE calls (
        run INTEGER NOT NULL REFERENCES runs,
        position INTEGER NOT NULL,   -- from 0, in the order that they ended
        site INTEGER NOT NULL REFERENCES sites,
        call INTEGER NOT NULL,
        step INTEGER NOT NULL,
        local_error REAL,
        drift REAL,
        step_size REAL,
        PRIMARY KEY (run, position)
    ) WITHOUT ROWID""",
    """CREATE TABLE mismatches (
        id INTEGER PRIMARY KEY,
        run INTEGER NOT NULL REFERENCES runs,
        call INTEGER NOT NULL,
        op TEXT NOT NULL,
        module TEXT NOT NULL,
        step INTEGER NOT NULL,
        level TEXT NOT NULL,
        kind TEXT NOT NULL,
        downstream INTEGER NOT NULL,
        detail TEXT NOT NULL,
        diagnosis TEXT NOT NULL,
        message TEXT NOT NULL,
        reproducer TEXT NOT NULL,    -- relative to the folder, if it lies inside
        stats TEXT NOT NULL,         -- JSON object
        stack TEXT NOT NULL,         -- JSON: [{file, line, function, source, library}], outermost first
        forward_stack TEXT NOT NULL,
        heat_map TEXT                -- JSON: {rows, columns, cells}
    )""",
    "CREATE INDEX mismatches_by_run ON mismatches (run, level, op, module)",
    """CREATE TABLE unchecked (      -- written when the run ends
        run INTEGER NOT NULL REFERENCES runs,
        op TEXT NOT NULL,
        reason TEXT NOT NULL,
        calls INTEGER NOT NULL,
        left_out INTEGER NOT NULL    -- 1 if the options chose that
    )""",
    "CREATE INDEX unchecked_by_run ON unchecked (run)",
    """CREATE TABLE notes (
        run INTEGER NOT NULL REFERENCES runs,
        kind TEXT NOT NULL,          -- note, known, unmet or stopped
        text TEXT NOT NULL
    )""",
    "CREATE INDEX notes_by_run ON notes (run)",
)

# Made by the first run that ends with an imprecise call.
IMPRECISE = """CREATE TABLE IF NOT EXISTS imprecise (
    run INTEGER NOT NULL REFERENCES runs,
    op TEXT NOT NULL,
    module TEXT NOT NULL,
    calls INTEGER NOT NULL,
    reason TEXT NOT NULL,        -- the arithmetic that explains their error
    error REAL NOT NULL          -- the largest
)"""

# Made by the first run in which NaN or an infinity begins.
NON_FINITE = """CREATE TABLE IF NOT EXISTS non_finite (
    run INTEGER NOT NULL REFERENCES runs,
    call INTEGER NOT NULL,
    op TEXT NOT NULL,
    module TEXT NOT NULL,
    step INTEGER NOT NULL,
    kind TEXT NOT NULL,          -- overflow, pole or invalid
    message TEXT NOT NULL,
    stack TEXT NOT NULL,         -- as in mismatches
    forward_stack TEXT NOT NULL
)"""

# Made by the first run that is a rank.
JOBS = """CREATE TABLE IF NOT EXISTS jobs (
    run INTEGER PRIMARY KEY REFERENCES runs,
    world_size INTEGER NOT NULL,
    job TEXT NOT NULL,           -- what its ranks know it by on every host; '' before its first collective
    chosen_ranks TEXT NOT NULL   -- JSON: [[start, stop, stride]] of the ranks option; [] for all
)"""
