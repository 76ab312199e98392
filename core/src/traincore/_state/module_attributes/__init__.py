"""Plain attributes and non-persistent buffers of modules, which a `state_dict` leaves out.

Only those that the run changed are saved, within a budget, and none can make a save fail.
"""
