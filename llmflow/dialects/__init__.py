"""What differs from one API to the next: its fields, its usage, its errors. No I/O."""
