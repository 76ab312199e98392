"""The journal, which holds a run's records on disk: its format, its writer and its reader.

A journal file is only ever appended to. So a kill loses at most its last frames, and a reader needs
no lock.
"""
