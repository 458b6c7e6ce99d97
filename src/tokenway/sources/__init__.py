"""Input files to records, and records to canonical shapes."""
