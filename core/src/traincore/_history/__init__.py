"""The journal of records: its format, its writer and its reader."""
