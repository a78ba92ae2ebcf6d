"""What version 3 of the store adds for publishing and accounts."""

FOR_PRIVACY = """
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
    CREATE TABLE reserved_names (name TEXT PRIMARY KEY);  -- that the home's own token submits under
    CREATE TRIGGER archive_reserved_names AFTER INSERT ON reserved_names BEGIN
        INSERT INTO unarchived (entry) VALUES ('accounts')
        ON CONFLICT (entry) DO UPDATE SET changes = changes + 1;
    END;
"""
