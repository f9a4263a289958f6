"""PostgreSQL: connections, migrations and the embedded server. Each feature keeps its own SQL."""
