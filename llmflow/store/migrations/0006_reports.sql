-- The waits of the requests that were served. One that never got a slot was neither within share nor borrowing.
ALTER TABLE usage_rollups
    ADD COLUMN delayed                bigint NOT NULL DEFAULT 0,  -- those that waited more than a second
    ADD COLUMN served_wait_us         bigint NOT NULL DEFAULT 0,
    ADD COLUMN longest_served_wait_us bigint NOT NULL DEFAULT 0;

UPDATE usage_rollups AS rollup
SET delayed = waits.delayed, served_wait_us = waits.total, longest_served_wait_us = waits.longest
FROM (
    SELECT date_bin('15 minutes', ended_at, 'epoch') AS bucket, series, borrowed,
           count(*) FILTER (WHERE wait_us > 1000000) AS delayed, sum(wait_us) AS total, max(wait_us) AS longest
    FROM usage_records WHERE instance IS NOT NULL AND wait_us > 0 GROUP BY 1, 2, 3
) AS waits
WHERE (rollup.bucket, rollup.series, rollup.borrowed) = (waits.bucket, waits.series, waits.borrowed);

-- No rollup of a closed month changes again.
CREATE TABLE closed_months (
    month     text PRIMARY KEY,  -- as 2027-01
    since     timestamptz NOT NULL,
    until     timestamptz NOT NULL,
    closed_at timestamptz NOT NULL DEFAULT now(),
    figures   bytea,  -- the report as JSON; null while it is being worked out
    sha256    text,
    CONSTRAINT figures_have_a_checksum CHECK ((figures IS NULL) = (sha256 IS NULL)),
    CONSTRAINT closed_months_do_not_overlap EXCLUDE USING gist (tstzrange(since, until) WITH &&)
);

CREATE TABLE anonymised_records (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    until    timestamptz NOT NULL
);

-- A step of a month's delivery: a format's upload, or the mail.
CREATE TABLE report_deliveries (
    month      text NOT NULL,
    step       text NOT NULL,
    claimed_at timestamptz NOT NULL DEFAULT now(),
    done_at    timestamptz,
    PRIMARY KEY (month, step)
);
