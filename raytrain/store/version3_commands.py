"""What version 3 of the store adds for commands."""

FOR_COMMANDS = """
    -- It has no foreign key: a row outlives its run until the copy on the node has been freed.
    CREATE TABLE command_outputs (
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, host TEXT NOT NULL, space TEXT, folder TEXT,
        is_on_node INTEGER NOT NULL DEFAULT 1, files INTEGER, bytes INTEGER,
        is_fetched INTEGER NOT NULL DEFAULT 0, trouble TEXT,
        PRIMARY KEY (run_id, attempt)
    );
    CREATE INDEX outputs_on_nodes ON command_outputs (run_id) WHERE is_on_node;
    INSERT INTO command_outputs (run_id, attempt, host, space)
        SELECT run_id, attempts.number,
            json_extract(holding, '$.host'), json_extract(holding, '$.keeper.space')
        FROM attempts JOIN runs ON runs.id = run_id
        WHERE json_extract(holding, '$.keeper') IS NOT NULL AND json_extract(spec, '$.snapshot') IS NOT NULL;

    CREATE TABLE node_names (space TEXT PRIMARY KEY, host TEXT NOT NULL);
    CREATE INDEX unfinished_keepers ON runs (id) WHERE keeper IS NOT NULL AND finished_at IS NULL;

    CREATE TABLE requests (key TEXT PRIMARY KEY, at REAL NOT NULL, answer BLOB);
    CREATE INDEX requests_by_age ON requests (at);
"""
