"""What each request used: priced, written to the spool before its answer ends, then stored once."""
