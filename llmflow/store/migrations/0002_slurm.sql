-- A key's account is org:NAME, team:NAME, project:TEAM/PATH, or for a member of a mirrored account slurm:NAME.
ALTER TABLE api_keys
    ADD COLUMN job_id      bigint,  -- the Slurm job that it ends with
    ADD COLUMN job_ends_at timestamptz;  -- that job's time limit, for when Slurm cannot be asked

CREATE INDEX api_keys_by_person ON api_keys (person, id);
CREATE INDEX api_keys_of_running_jobs ON api_keys (job_id) WHERE job_id IS NOT NULL AND revoked_at IS NULL;

CREATE TABLE slurm_mirror (
    only_row   boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    tree       json NOT NULL,
    changed_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE model_targets (
    model   text PRIMARY KEY,
    wanted  integer NOT NULL,
    ceiling integer,
    settled boolean NOT NULL
);

-- The slots that one set of reservations divided, while a gateway ran and nothing changed.
CREATE TABLE capacity_history (
    since    timestamptz NOT NULL,
    until    timestamptz NOT NULL,
    pool     text NOT NULL,
    model    text,  -- null for the slots that a pool's models have between them
    capacity integer NOT NULL,
    gpus     double precision,  -- null when an instance does not state its own
    shares   jsonb NOT NULL,  -- fractions, by organisation
    reserved jsonb NOT NULL  -- slots, likewise
);

CREATE UNIQUE INDEX capacity_history_by_start ON capacity_history (since, pool, coalesce(model, ''));

-- While an instance took requests.
CREATE TABLE instance_history (
    since    timestamptz NOT NULL,
    until    timestamptz NOT NULL,
    model    text NOT NULL,
    instance text NOT NULL,  -- as in usage_records
    pool     text NOT NULL,
    capacity integer,
    gpus     double precision,
    job_id   bigint,
    node     text,
    PRIMARY KEY (since, model, instance)
);
