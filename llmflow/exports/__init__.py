"""Places outside the database, where each object is written once: a directory, or an S3 bucket."""
