"""What a run's folder tells of how the run is going, and of where its time went.

`status` is about the present, and `attempts` about each start. Both only read.
"""
