CREATE TABLE audit_entries (
    seq   bigint PRIMARY KEY CHECK (seq > 0),
    entry json NOT NULL,  -- not jsonb: these very bytes are hashed
    hash  bytea NOT NULL
);

CREATE TABLE audit_checkpoints (
    seq       bigint PRIMARY KEY,
    hash      text NOT NULL,  -- text, as in the message that is signed
    time      text NOT NULL,
    pruned    boolean NOT NULL,  -- retention has deleted this entry and all before it
    key       text NOT NULL,
    signature text NOT NULL
);

-- This stops accidents. Against the owner of the tables, there are the signatures and the anchors.
CREATE FUNCTION audit_is_append_only() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' AND current_setting('llmflow.pruning', true) = 'on' THEN
        RETURN NULL;
    END IF;
    RAISE EXCEPTION 'The audit log is append-only.' USING HINT = 'To shorten it, set a retention in the audit block.';
END
$$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit_entries
    EXECUTE FUNCTION audit_is_append_only();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit_checkpoints
    EXECUTE FUNCTION audit_is_append_only();
