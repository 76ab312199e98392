"""Delivering records to the journal and then to the sinks, off the training thread.

`dispatcher` numbers each draft and writes it to the journal. `group` puts it in every sink's
`queue`, from which that sink's `worker` thread calls `write_records`. No sink can slow or break
training or another sink, and one that falls behind catches up from the journal.
"""
