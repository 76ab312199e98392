"""The training loop: epochs, passes, steps, and the boundaries at which it saves or stops.

After a resume it fast-forwards to the checkpoint's position. State is captured only at a boundary,
after every hook there has run, and an exception never saves.
"""
