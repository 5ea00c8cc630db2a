"""The SQLite file of a report folder."""
