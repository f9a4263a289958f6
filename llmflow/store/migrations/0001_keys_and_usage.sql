CREATE TABLE api_keys (
    id         text PRIMARY KEY,
    digest     bytea NOT NULL UNIQUE CHECK (length(digest) = 32),  -- SHA-256 of the secret
    account    text NOT NULL,
    person     text,  -- null when the account alone owns the key
    name       text NOT NULL,
    class      text NOT NULL CHECK (class IN ('interactive', 'batch')),
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE INDEX api_keys_by_account ON api_keys (account);

-- Everything that usage is grouped by, as it stood when the request was made. The two large tables
-- refer to it by a number, which keeps their rows short and lets a report add up before it joins.
CREATE TABLE usage_series (
    id          integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    fingerprint bytea NOT NULL UNIQUE,
    org         text NOT NULL,
    team        text,
    project     text,
    person      text,
    key_id      text NOT NULL,
    model       text NOT NULL,
    pool        text NOT NULL,
    class       text NOT NULL,
    unit        text NOT NULL
);

-- One row for each request. The key makes storing a record twice harmless, and starts with the time so
-- that inserts touch the end of one index only. There is no foreign key, which would double their cost.
CREATE TABLE usage_records (
    ended_at          timestamptz NOT NULL,
    id                uuid NOT NULL,
    cost_nano         bigint,  -- billionths of the series' unit; null when the model has no prices
    slot_us           bigint NOT NULL,
    gpu_us            bigint,  -- occupied GPU time; null when the instance does not state its GPUs
    discarded_slot_us bigint NOT NULL,  -- attempts that were reclaimed or failed: the pool's overhead
    discarded_gpu_us  bigint,
    wait_us           bigint NOT NULL,
    latency_us        bigint NOT NULL,
    prompt_tokens     bigint NOT NULL,
    cached_tokens     bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    series            integer NOT NULL,
    width             integer NOT NULL,
    reclaims          integer NOT NULL,
    status            smallint NOT NULL,
    priority          smallint NOT NULL,
    borrowed          boolean NOT NULL,
    stream            boolean NOT NULL,
    estimated         boolean NOT NULL,
    route             text NOT NULL,
    instance          text,  -- null when no engine served it
    PRIMARY KEY (ended_at, id)
) PARTITION BY RANGE (ended_at);

-- A month is a table, so that old ones can be dropped or moved without touching the rest.
CREATE FUNCTION add_usage_partition(month date) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    partition text := 'usage_records_' || to_char(month, 'YYYY_MM');
BEGIN
    IF to_regclass(partition) IS NULL THEN
        -- Attaching, unlike CREATE ... PARTITION OF, does not wait for the reports that are running.
        EXECUTE format('CREATE TABLE %I (LIKE usage_records)', partition);
        EXECUTE format(
            'ALTER TABLE usage_records ATTACH PARTITION %I FOR VALUES FROM (%L) TO (%L)',
            partition, month::timestamp AT TIME ZONE 'UTC', (month + interval '1 month') AT TIME ZONE 'UTC'
        );
    END IF;
END
$$;

-- Sums of the records, written in the same statement. Every time zone's day starts on a quarter hour.
CREATE TABLE usage_rollups (
    bucket            timestamptz NOT NULL,
    requests          bigint NOT NULL,
    unserved          bigint NOT NULL,
    estimated         bigint NOT NULL,
    prompt_tokens     bigint NOT NULL,
    cached_tokens     bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    cost_nano         bigint,
    slot_us           bigint NOT NULL,
    gpu_us            bigint,
    discarded_slot_us bigint NOT NULL,
    discarded_gpu_us  bigint,
    wait_us           bigint NOT NULL,
    longest_wait_us   bigint NOT NULL,
    reclaims          bigint NOT NULL,
    series            integer NOT NULL REFERENCES usage_series,
    borrowed          boolean NOT NULL,
    PRIMARY KEY (bucket, series, borrowed),
    CONSTRAINT bucket_is_a_quarter_hour CHECK (extract(epoch FROM bucket) % 900 = 0)
);
