"""The store's format. Migration n takes it from version n - 1 to n, and never changes once released."""

_VERSION_1 = """
    CREATE TABLE sweeps (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        owner TEXT NOT NULL,
        created_at REAL NOT NULL,
        halving INTEGER NOT NULL,
        request_key TEXT UNIQUE,
        request_digest TEXT
    );
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        request_key TEXT UNIQUE,
        request_digest TEXT,  -- of the spec as it was sent
        name TEXT NOT NULL,
        owner TEXT NOT NULL,
        state TEXT NOT NULL,
        reason TEXT,
        priority TEXT NOT NULL,
        parameters INTEGER NOT NULL,
        total_steps INTEGER,  -- NULL: it has no end
        tokens_per_step INTEGER NOT NULL,
        flops_per_step REAL NOT NULL,
        demand TEXT NOT NULL,
        kept_bytes INTEGER NOT NULL,  -- that its checkpoints will take
        step INTEGER NOT NULL DEFAULT 0,
        loss REAL,
        val_loss REAL,
        test_loss REAL,
        tokens_per_second REAL,
        attempts INTEGER NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0,
        not_before REAL NOT NULL DEFAULT 0,
        created_at REAL NOT NULL,
        queued_at REAL NOT NULL,
        started_at REAL,
        finished_at REAL,
        hub_url TEXT,
        publishing TEXT,
        sweep TEXT REFERENCES sweeps,
        overrides TEXT,  -- what its sweep varied
        parent TEXT,  -- the run that it goes on from, which may have been removed
        parent_step INTEGER,
        rung INTEGER,  -- the step at which halving next judges it
        awaits TEXT,  -- 'parent' or 'rung'
        confined INTEGER NOT NULL DEFAULT 0,  -- a member submitted it
        data TEXT,  -- the data plan
        spec TEXT NOT NULL,  -- with each auto as it was resolved
        submitted TEXT NOT NULL  -- with each auto as it was written
    );
    CREATE INDEX runs_by_state ON runs (state, step, tokens_per_step);
    CREATE INDEX runs_by_name ON runs (name);
    CREATE INDEX runs_by_owner ON runs (owner, state);
    CREATE INDEX runs_by_sweep ON runs (sweep, state) WHERE sweep NOT NULL;
    CREATE INDEX branches ON runs (parent) WHERE awaits = 'parent';
    CREATE INDEX racing ON runs (sweep) WHERE rung NOT NULL;
    CREATE INDEX runs_by_finish ON runs (finished_at);

    CREATE TABLE attempts (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        number INTEGER NOT NULL,
        actor TEXT NOT NULL,
        slots TEXT NOT NULL,
        workers TEXT NOT NULL DEFAULT '[]',
        borrowed_from TEXT,
        was_overdue INTEGER NOT NULL,
        started_at REAL NOT NULL,
        seen_at REAL NOT NULL,
        last_report INTEGER NOT NULL DEFAULT 0,
        advances INTEGER NOT NULL DEFAULT 0,
        first_step INTEGER,
        wants_sample INTEGER NOT NULL DEFAULT 0,
        readings TEXT NOT NULL DEFAULT '{}',  -- each rank's newest
        stop TEXT,
        stop_reason TEXT,
        ended_at REAL,
        outcome TEXT,
        detail TEXT,
        PRIMARY KEY (run_id, number)
    );
    CREATE UNIQUE INDEX one_open_attempt ON attempts (run_id) WHERE ended_at IS NULL;

    CREATE TABLE events (
        id INTEGER PRIMARY KEY,
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        at REAL NOT NULL,
        kind TEXT NOT NULL,
        message TEXT NOT NULL
    );
    CREATE INDEX events_by_run ON events (run_id);

    CREATE TABLE log_lines (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        at REAL NOT NULL,
        text TEXT NOT NULL
    );
    CREATE INDEX log_lines_by_run ON log_lines (run_id);

    CREATE TABLE metrics (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        step INTEGER NOT NULL,
        loss REAL,
        grad_norm REAL,
        validated INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (run_id, step)
    );
    -- A long curve is thinned from these two, without a look at its records.
    CREATE INDEX metrics_in_brief ON metrics (run_id, step, loss, grad_norm);
    CREATE INDEX validations ON metrics (run_id, step) WHERE validated;

    CREATE TABLE samples (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        step INTEGER NOT NULL,
        text TEXT NOT NULL,
        PRIMARY KEY (run_id, step)
    );
    CREATE TABLE notices (
        run_id TEXT PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
        tries INTEGER NOT NULL,
        not_before REAL NOT NULL
    );
    CREATE TABLE counters (name TEXT PRIMARY KEY, value REAL NOT NULL);

    CREATE TABLE waits (
        run_id TEXT PRIMARY KEY,
        place INTEGER NOT NULL,
        reason TEXT NOT NULL,
        expected_start REAL
    ) WITHOUT ROWID;
    CREATE INDEX waits_in_order ON waits (place);

    CREATE TABLE recipes (id TEXT PRIMARY KEY, recipe TEXT NOT NULL);
    CREATE TABLE token_needs (
        needed_by TEXT NOT NULL,  -- a run or a cache build
        key TEXT NOT NULL,
        recipe TEXT NOT NULL REFERENCES recipes,
        tokens INTEGER NOT NULL,
        shards INTEGER NOT NULL,
        is_open INTEGER NOT NULL DEFAULT 1  -- until that is over; kept here so that no run has to be read
    );
    CREATE INDEX token_needs_by_user ON token_needs (needed_by);
    CREATE INDEX open_needs ON token_needs (is_open, key, recipe, tokens, shards);
    CREATE TABLE cache_builds (
        id TEXT PRIMARY KEY,
        state TEXT NOT NULL,
        reason TEXT,
        whole INTEGER NOT NULL,
        data TEXT,
        spec TEXT NOT NULL,
        member TEXT  -- who asked for it, unless an admin did
    );
    CREATE TRIGGER needs_follow_their_run AFTER UPDATE OF finished_at ON runs BEGIN
        UPDATE token_needs SET is_open = NEW.finished_at IS NULL WHERE needed_by = NEW.id;
    END;
    CREATE TRIGGER needs_follow_their_build AFTER UPDATE OF state ON cache_builds BEGIN
        UPDATE token_needs SET is_open = NEW.state = 'building' WHERE needed_by = NEW.id;
    END;

    CREATE TABLE users (
        name TEXT PRIMARY KEY,
        role TEXT,  -- NULL: there is no account
        policy TEXT NOT NULL DEFAULT '{}',
        usage REAL NOT NULL DEFAULT 0,
        usage_at REAL NOT NULL DEFAULT 0,
        gpu_seconds REAL NOT NULL DEFAULT 0,
        cpu_seconds REAL NOT NULL DEFAULT 0,
        last_overdue_start REAL NOT NULL DEFAULT 0
    );
    CREATE TABLE tokens (
        id TEXT PRIMARY KEY,
        user TEXT NOT NULL REFERENCES users,
        hash TEXT NOT NULL UNIQUE,
        created_at REAL NOT NULL
    );
    CREATE TABLE sessions (hash TEXT PRIMARY KEY, token TEXT NOT NULL, expires_at REAL NOT NULL);
    CREATE TABLE uploads (
        owner TEXT NOT NULL,
        digest TEXT NOT NULL,
        size INTEGER NOT NULL,
        at REAL NOT NULL,
        PRIMARY KEY (owner, digest)
    );
    CREATE TABLE bundles (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        files TEXT NOT NULL,
        used_at REAL NOT NULL
    );
    CREATE TABLE publications (
        run_id TEXT PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
        repo TEXT NOT NULL,
        private INTEGER NOT NULL,
        tries INTEGER NOT NULL,
        not_before REAL NOT NULL
    );

    CREATE TABLE archived (
        entry TEXT NOT NULL,  -- a run
        path TEXT NOT NULL,
        size INTEGER NOT NULL,
        sha256 TEXT NOT NULL,
        stamp TEXT NOT NULL,
        PRIMARY KEY (entry, path)
    );
    CREATE INDEX archived_by_path ON archived (path);
    CREATE TABLE unarchived (
        entry TEXT PRIMARY KEY,
        changes INTEGER NOT NULL DEFAULT 1,
        not_before REAL NOT NULL DEFAULT 0
    );

    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE views (name TEXT PRIMARY KEY, value TEXT NOT NULL);

    -- The actors poll this one number to learn that there is something to do.
    CREATE TABLE revision (number INTEGER NOT NULL);
    INSERT INTO revision VALUES (0);
    CREATE TRIGGER wake_0 AFTER INSERT ON runs BEGIN
        UPDATE revision SET number = number + 1;
    END;
    CREATE TRIGGER wake_1 AFTER UPDATE OF state, priority, data, awaits ON runs BEGIN
        UPDATE revision SET number = number + 1;
    END;
    CREATE TRIGGER wake_2 AFTER UPDATE OF ended_at, stop ON attempts BEGIN
        UPDATE revision SET number = number + 1;
    END;
    CREATE TRIGGER wake_3 AFTER INSERT ON cache_builds BEGIN
        UPDATE revision SET number = number + 1;
    END;
    CREATE TRIGGER wake_4 AFTER UPDATE OF state, data ON cache_builds BEGIN
        UPDATE revision SET number = number + 1;
    END;
    CREATE TRIGGER wake_5 AFTER INSERT ON settings BEGIN
        UPDATE revision SET number = number + 1;
    END;
    CREATE TRIGGER wake_6 AFTER INSERT ON users BEGIN
        UPDATE revision SET number = number + 1;
    END;
    CREATE TRIGGER wake_7 AFTER UPDATE OF policy ON users BEGIN
        UPDATE revision SET number = number + 1;
    END;

    -- What the archive must hear of. Every change of a run makes an event.
    CREATE TRIGGER archive_0 AFTER INSERT ON events BEGIN
        INSERT INTO unarchived (entry) VALUES (NEW.run_id)
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_1 AFTER DELETE ON runs BEGIN
        INSERT INTO unarchived (entry) VALUES (OLD.id)
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_2 AFTER INSERT ON users BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_3 AFTER UPDATE ON users BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_4 AFTER INSERT ON tokens BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_5 AFTER DELETE ON tokens BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_6 AFTER INSERT ON bundles BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_7 AFTER DELETE ON bundles BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
    CREATE TRIGGER archive_8 AFTER INSERT ON settings WHEN NEW.name != 'stopping' BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
"""

_VERSION_2 = """
    -- What a user asked for belongs to the run. Version 1 kept it in the open attempt.
    ALTER TABLE runs ADD COLUMN request TEXT;
    ALTER TABLE runs ADD COLUMN request_step INTEGER;  -- a stop takes effect at this step or later
    ALTER TABLE runs ADD COLUMN request_reason TEXT;
    UPDATE runs SET request = iif(stop = 'end', 'stop', 'pause'), request_step = max(1, step),
        request_reason = stop_reason
    FROM attempts WHERE run_id = id AND ended_at IS NULL AND state = 'running' AND stop IN ('end', 'pause');
    UPDATE attempts SET stop = NULL, stop_reason = NULL WHERE ended_at IS NULL AND stop IN ('end', 'pause');
    ALTER TABLE runs ADD COLUMN machines TEXT;  -- the kinds of machine that it was admitted for
    ALTER TABLE runs ADD COLUMN last_step INTEGER;  -- with its limits; NULL: it has no end
    ALTER TABLE runs ADD COLUMN max_seconds REAL;
    UPDATE runs SET max_seconds = json_extract(spec, '$.stop.time'), last_step = (
        SELECT min(value) FROM json_each(json_array(
            total_steps,
            json_extract(spec, '$.stop.steps'),
            (json_extract(spec, '$.stop.tokens') + tokens_per_step - 1) / tokens_per_step
        ))
    );
    ALTER TABLE runs ADD COLUMN full_nodes TEXT;  -- whose own disk was full for it
    ALTER TABLE attempts ADD COLUMN warning TEXT;
    UPDATE views SET value = replace(value, '"shapes":', '"machine_types":') WHERE name = 'cluster';
    ALTER TABLE runs ADD COLUMN kind TEXT NOT NULL DEFAULT 'training';
    ALTER TABLE runs ADD COLUMN written TEXT;  -- as its user wrote it, with no default filled in
    ALTER TABLE runs ADD COLUMN fast_paths TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE runs ADD COLUMN proof TEXT;  -- that its fast paths rest on
    ALTER TABLE runs ADD COLUMN peak_bytes INTEGER;
    CREATE TABLE proofs (
        key TEXT PRIMARY KEY,
        prover_run TEXT,  -- with the next: who is making it, while that attempt is open
        prover_attempt INTEGER,
        shape TEXT,  -- with the rest: what the last run that used it came to
        card TEXT,
        micro_batch INTEGER,
        peak_bytes INTEGER,
        has_graph INTEGER
    );
    CREATE INDEX proofs_by_shape ON proofs (shape);
    CREATE TABLE trials (
        proof TEXT NOT NULL REFERENCES proofs (key),
        paths TEXT NOT NULL,
        trial TEXT NOT NULL,
        at REAL NOT NULL,
        later_fault TEXT,
        later_run TEXT,
        PRIMARY KEY (proof, paths)
    );
    ALTER TABLE runs ADD COLUMN is_preemptible INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE runs ADD COLUMN follows TEXT;  -- the runs that must end well first
    ALTER TABLE runs ADD COLUMN is_blocked INTEGER NOT NULL DEFAULT 0;  -- until they have
    CREATE INDEX blocked_runs ON runs (state) WHERE is_blocked;
    ALTER TABLE runs ADD COLUMN keeper TEXT;  -- that waits to start its command
    ALTER TABLE runs ADD COLUMN step_seconds REAL;  -- as a command's output tells
    ALTER TABLE attempts ADD COLUMN holding TEXT;
    ALTER TABLE attempts ADD COLUMN exit_code INTEGER;
    ALTER TABLE log_lines ADD COLUMN is_output INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE runs ADD COLUMN scoring TEXT;  -- the tasks and the models that it has pinned
    CREATE TABLE scores (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        number INTEGER NOT NULL,  -- the run's step, or an evaluation's model
        task TEXT NOT NULL,
        weights TEXT,
        score TEXT NOT NULL,
        items BLOB NOT NULL,
        PRIMARY KEY (run_id, number, task)
    );
    CREATE INDEX scores_by_weights ON scores (weights, task);
    ALTER TABLE sweeps ADD COLUMN metric TEXT;
    ALTER TABLE publications ADD COLUMN gguf TEXT;
    ALTER TABLE runs ADD COLUMN tags TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE runs ADD COLUMN note TEXT;
    ALTER TABLE runs ADD COLUMN project TEXT;
    ALTER TABLE runs ADD COLUMN origin TEXT;
    ALTER TABLE attempts ADD COLUMN environments TEXT;
    ALTER TABLE attempts ADD COLUMN other_advances INTEGER NOT NULL DEFAULT 0;  -- of its other ranks
    ALTER TABLE runs ADD COLUMN hub_step INTEGER;  -- that was published
    ALTER TABLE publications ADD COLUMN id TEXT NOT NULL DEFAULT '';  -- tells it from the run's earlier ones
    ALTER TABLE users ADD COLUMN was_removed INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE invitations (
        id TEXT PRIMARY KEY,
        hash TEXT NOT NULL UNIQUE,
        uses_left INTEGER NOT NULL,
        expires_at REAL NOT NULL,
        policy TEXT NOT NULL
    );
    CREATE TABLE identities (
        issuer TEXT NOT NULL,
        subject TEXT NOT NULL,
        user TEXT,  -- NULL: their account was removed
        token TEXT,  -- that their browsers' sessions belong to
        PRIMARY KEY (issuer, subject)
    );
    CREATE TRIGGER wake_8 AFTER UPDATE OF request, is_blocked ON runs BEGIN
        UPDATE revision SET number = number + 1;
    END;
"""

_VERSION_3 = """
    ALTER TABLE runs ADD COLUMN saved_step INTEGER;  -- of its newest checkpoint, so that a missing one shows
    UPDATE runs SET saved_step = step WHERE kind = 'training' AND state = 'succeeded';
    ALTER TABLE runs ADD COLUMN removed_well TEXT;  -- of those that it follows: removed after they ended well
    CREATE TABLE archived_entries (  -- the entry that this home last wrote or took in
        entry TEXT PRIMARY KEY,
        generation INTEGER NOT NULL,
        at REAL NOT NULL
    );
    CREATE TABLE archive_writes (  -- noted before each upload, so that one that broke off is known as ours
        entry TEXT NOT NULL,
        path TEXT NOT NULL,
        PRIMARY KEY (entry, path)
    );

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

    ALTER TABLE runs ADD COLUMN hub_repos TEXT;  -- each that got files, with its visibility
    ALTER TABLE runs ADD COLUMN hub_request TEXT;  -- the last
    UPDATE runs SET hub_repos = (
        SELECT json_group_array(json_object('url', url, 'step', iif(url = runs.hub_url, runs.hub_step, NULL)))
        FROM (
            SELECT message AS url FROM events
            WHERE run_id = runs.id AND kind = 'publish' AND message LIKE 'http%'
            UNION SELECT runs.hub_url
        )
    ) WHERE hub_url IS NOT NULL;

    -- `private: false` used to be filled in as the default. It stays only where the user wrote it.
    UPDATE runs SET
        spec = json_remove(spec, '$.publish.private'),
        submitted = json_remove(submitted, '$.publish.private')
    WHERE json_extract(submitted, '$.publish.private') = 0
        AND json_type(written, '$.publish.private') IS NULL;
    UPDATE publications SET private = 1 WHERE NOT EXISTS (
        SELECT 1 FROM runs WHERE runs.id = run_id
        AND json_extract(submitted, '$.publish.private') = 0
        AND json_extract(submitted, '$.publish.repo') = repo
    );
    UPDATE runs SET hub_request = (
        SELECT json_object(
            'id', publications.id, 'repo', repo, 'private', json(iif(private, 'true', 'false')), 'gguf', gguf
        ) FROM publications WHERE run_id = runs.id
    ) WHERE id IN (SELECT run_id FROM publications);

    ALTER TABLE users ADD COLUMN has_joined INTEGER NOT NULL DEFAULT 0;  -- and so chose their own name
    UPDATE users SET has_joined = 1 WHERE name IN (SELECT user FROM identities);

    CREATE INDEX metrics_not_finite ON metrics (run_id, step, loss, grad_norm)
        WHERE loss IS NULL OR grad_norm IS NULL;

    -- Where a run's time goes. The runs of earlier releases keep a NULL in `timed_as`, and are not timed.
    ALTER TABLE runs ADD COLUMN timed_as TEXT;
    ALTER TABLE runs ADD COLUMN timed_since REAL;
    ALTER TABLE runs ADD COLUMN timed_seconds TEXT NOT NULL DEFAULT '{}';
    CREATE TRIGGER time_runs AFTER UPDATE OF state, is_blocked, awaits ON runs WHEN NEW.timed_as IS NOT NULL
    BEGIN
        UPDATE runs SET
            timed_seconds = json_set(
                timed_seconds,
                '$.' || timed_as,
                coalesce(json_extract(timed_seconds, '$.' || timed_as), 0)
                    + max(0, (julianday('now') - 2440587.5) * 86400 - timed_since)
            ),
            timed_since = (julianday('now') - 2440587.5) * 86400,
            timed_as = CASE
                WHEN state = 'queued' THEN 'waiting'
                WHEN state = 'preparing' AND (is_blocked OR awaits IS NOT NULL) THEN 'waiting'
                ELSE state
            END
        WHERE id = NEW.id;
    END;
    ALTER TABLE attempts ADD COLUMN timesheet TEXT;  -- its worker's seconds, by activity
    ALTER TABLE attempts ADD COLUMN timed_since REAL;  -- when the worker's clock began, by the service's
    ALTER TABLE attempts ADD COLUMN reached_step INTEGER;
    ALTER TABLE attempts ADD COLUMN peak_flops REAL;

    ALTER TABLE waits ADD COLUMN is_limit INTEGER NOT NULL DEFAULT 0;  -- The start goes by a time limit.

    -- What became of a source's documents. The cache counts them too, but may evict its entry.
    ALTER TABLE recipes ADD COLUMN counts TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE recipes ADD COLUMN is_counted_whole INTEGER NOT NULL DEFAULT 0;

    -- One task's items may be scored under several names.
    CREATE TABLE labelled_scores (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        number INTEGER NOT NULL,  -- the run's step, or an evaluation's model
        task TEXT NOT NULL,
        weights TEXT,
        score TEXT NOT NULL,
        items BLOB NOT NULL,
        label TEXT NOT NULL,
        PRIMARY KEY (run_id, number, task, label)
    );
    INSERT INTO labelled_scores SELECT *, json_extract(score, '$.label') FROM scores ORDER BY rowid;
    DROP TABLE scores;
    ALTER TABLE labelled_scores RENAME TO scores;
    CREATE INDEX scores_by_weights ON scores (weights, task);

    -- A command's earlier stages. The records of its current one are in `metrics`.
    CREATE TABLE stages (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        number INTEGER NOT NULL,
        summary TEXT NOT NULL,
        PRIMARY KEY (run_id, number)
    );
    CREATE TABLE stage_metrics (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        stage INTEGER NOT NULL,
        step INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (run_id, stage, step)
    );

    -- A model from a factory took classic's defaults under either recipe, and now takes its recipe's.
    UPDATE runs SET
        spec = json_set(spec, '$.recipe', 'classic'),
        submitted = json_set(submitted, '$.recipe', 'classic')
    WHERE json_extract(spec, '$.recipe') = 'tuned' AND json_extract(spec, '$.model.factory') IS NOT NULL;

    -- The metrics in each run's curve, so that no search reads a curve for one that it lacks.
    CREATE TABLE metric_names (
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        name TEXT NOT NULL,
        PRIMARY KEY (run_id, name)
    );
    CREATE INDEX metric_names_by_name ON metric_names (name);
    -- Only a command or a run's own code may have logged a metric at any step.
    INSERT OR IGNORE INTO metric_names SELECT runs.id, each.key
        FROM runs CROSS JOIN metrics ON run_id = runs.id, json_each(record) AS each
        WHERE kind = 'command' OR json_extract(spec, '$.code') IS NOT NULL OR validated
            OR metrics.step = (SELECT max(step) FROM metrics WHERE run_id = runs.id);

    -- What a command's last start ran with.
    CREATE TABLE command_records (
        run_id TEXT PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
        libraries TEXT,
        code TEXT,  -- its commit, and what was left out
        packed BLOB  -- its files and its uncommitted diff
    );

    ALTER TABLE runs ADD COLUMN start_at REAL;  -- It does not start before this.
    ALTER TABLE runs ADD COLUMN speed_workers INTEGER;  -- that its speed stands for, if not its demand's
    ALTER TABLE attempts ADD COLUMN next_slots TEXT;  -- that the resize which is under way gives its run
    ALTER TABLE attempts ADD COLUMN resize_reason TEXT;
    ALTER TABLE attempts ADD COLUMN resized_from INTEGER;  -- the size of the attempt that it took over from
    ALTER TABLE attempts ADD COLUMN held_since REAL;  -- when its run last left the queue, if it took over
    ALTER TABLE attempts ADD COLUMN borrowed_gpus INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE attempts ADD COLUMN workers_reason TEXT;
    ALTER TABLE attempts ADD COLUMN helpers TEXT;  -- its gang's leader, and the ranks that its run grows into
    CREATE TABLE gang_speeds (
        shape TEXT NOT NULL,
        place TEXT NOT NULL,
        workers INTEGER NOT NULL,
        step_seconds REAL NOT NULL,
        at REAL NOT NULL,
        PRIMARY KEY (shape, place, workers)
    );
    CREATE TABLE gang_faults (shape TEXT, place TEXT NOT NULL, workers INTEGER NOT NULL, at REAL NOT NULL);
    CREATE TRIGGER wake_for_resizes AFTER UPDATE OF next_slots ON attempts BEGIN
        UPDATE revision SET number = number + 1;
    END;

    CREATE TABLE reserved_names (name TEXT PRIMARY KEY);  -- that the home's own token submits under
    CREATE TRIGGER archive_reserved_names AFTER INSERT ON reserved_names BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
"""

MIGRATIONS = [_VERSION_1, _VERSION_2, _VERSION_3]
