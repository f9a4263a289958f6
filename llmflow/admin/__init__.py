"""The admin API, served by Hypercorn on a listener of its own."""
