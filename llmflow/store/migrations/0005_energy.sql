-- What one instance's GPUs drew in a quarter hour. Whose energy it was is worked out from usage_rollups when it is
-- read, so a record that is stored late still gets its part.
CREATE TABLE energy_readings (
    bucket      timestamptz NOT NULL,
    -- A gateway writes its own row again as it grows, so a write that is repeated adds nothing.
    id          uuid NOT NULL DEFAULT gen_random_uuid(),
    active_mj   bigint NOT NULL CHECK (active_mj >= 0),  -- drawn while it had requests, above idle_watts
    idle_mj     bigint NOT NULL CHECK (idle_mj >= 0),
    watched_ms  bigint NOT NULL,  -- how long it should have been measured
    measured_ms bigint NOT NULL,  -- how long it was, averaged over its GPUs
    job_id      bigint,
    model       text NOT NULL,
    pool        text NOT NULL,
    instance    text NOT NULL,  -- as in usage_records
    PRIMARY KEY (bucket, id),
    CONSTRAINT bucket_is_a_quarter_hour CHECK (extract(epoch FROM bucket) % 900 = 0)
);
