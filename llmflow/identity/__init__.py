"""Who is calling: API keys, and the limit on failed attempts."""
