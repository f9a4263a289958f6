"""When each key was last used. It is noted as records are stored, so it costs a request nothing."""

from llmflow.ledger.records import Record
from llmflow.store.database import Connection

# A key that is being changed is passed over, so that shipping never waits for the admin API.
_NOTE = """
UPDATE api_keys SET last_used_at = due.minute
FROM (
    SELECT id, to_timestamp(used.minute) AS minute
    FROM api_keys JOIN unnest(%s::text[], %s::bigint[]) AS used (id, minute) USING (id)
    WHERE (last_used_at >= to_timestamp(used.minute)) IS NOT TRUE
    FOR UPDATE OF api_keys SKIP LOCKED
) AS due
WHERE api_keys.id = due.id
"""


def note_last_use(records: list[Record], connection: Connection) -> None:
    minutes = {record.series.key_id: record.ended_us // 60_000_000 * 60 for record in records}
    connection.execute(_NOTE, [list(minutes), list(minutes.values())])
