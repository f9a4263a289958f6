"""Who gets an engine's slots, and in what order. No I/O: callers hand in the time."""
