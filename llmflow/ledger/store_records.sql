-- Stores a JSON array of records, and adds the ones that were not there yet to the rollups.
WITH stored AS (
    INSERT INTO usage_records
    SELECT timestamptz 'epoch' + ended_us * interval '1 microsecond', id, cost_nano, slot_us, gpu_us,
           discarded_slot_us, discarded_gpu_us, wait_us, latency_us,
           prompt_tokens, cached_tokens, completion_tokens, series, width, reclaims, status, priority,
           borrowed, stream, estimated, route, instance
    FROM json_to_recordset(%s::json) AS record (
        id uuid, ended_us bigint, series integer, route text, instance text, status smallint,
        prompt_tokens bigint, cached_tokens bigint, completion_tokens bigint, estimated boolean,
        cost_nano bigint, width integer, slot_us bigint, gpu_us bigint,
        discarded_slot_us bigint, discarded_gpu_us bigint, wait_us bigint, latency_us bigint,
        reclaims integer, priority smallint, borrowed boolean, stream boolean
    )
    ON CONFLICT DO NOTHING
    RETURNING *
),
-- A record that comes after its month was closed keeps its time, and counts where the next open month begins.
closed AS MATERIALIZED (
    SELECT unnest(range_agg(tstzrange(since, until))) AS months FROM closed_months
)
INSERT INTO usage_rollups AS rollup
SELECT coalesce(upper(closed.months), date_bin('15 minutes', ended_at, 'epoch')),
       count(instance), count(*) - count(instance), count(*) FILTER (WHERE estimated),
       sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens), sum(cost_nano),
       sum(slot_us), sum(gpu_us), sum(discarded_slot_us), sum(discarded_gpu_us),
       sum(wait_us), max(wait_us), sum(reclaims), series, borrowed,
       count(instance) FILTER (WHERE wait_us > 1000000),
       coalesce(sum(wait_us) FILTER (WHERE instance IS NOT NULL), 0),
       coalesce(max(wait_us) FILTER (WHERE instance IS NOT NULL), 0)
FROM stored LEFT JOIN closed ON closed.months @> ended_at
GROUP BY 1, series, borrowed
ORDER BY 1, series, borrowed  -- so that two writers lock rows in the same order
ON CONFLICT (bucket, series, borrowed) DO UPDATE SET
    requests          = rollup.requests + excluded.requests,
    unserved          = rollup.unserved + excluded.unserved,
    estimated         = rollup.estimated + excluded.estimated,
    prompt_tokens     = rollup.prompt_tokens + excluded.prompt_tokens,
    cached_tokens     = rollup.cached_tokens + excluded.cached_tokens,
    completion_tokens = rollup.completion_tokens + excluded.completion_tokens,
    cost_nano         = coalesce(rollup.cost_nano + excluded.cost_nano, rollup.cost_nano, excluded.cost_nano),
    slot_us           = rollup.slot_us + excluded.slot_us,
    gpu_us            = coalesce(rollup.gpu_us + excluded.gpu_us, rollup.gpu_us, excluded.gpu_us),
    discarded_slot_us = rollup.discarded_slot_us + excluded.discarded_slot_us,
    discarded_gpu_us  = coalesce(
        rollup.discarded_gpu_us + excluded.discarded_gpu_us, rollup.discarded_gpu_us, excluded.discarded_gpu_us
    ),
    wait_us           = rollup.wait_us + excluded.wait_us,
    longest_wait_us   = greatest(rollup.longest_wait_us, excluded.longest_wait_us),
    reclaims          = rollup.reclaims + excluded.reclaims,
    delayed           = rollup.delayed + excluded.delayed,
    served_wait_us    = rollup.served_wait_us + excluded.served_wait_us,
    longest_served_wait_us = greatest(rollup.longest_served_wait_us, excluded.longest_served_wait_us)
