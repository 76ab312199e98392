"""Settings that the script changed between two starts, such as a learning rate: `Run(on_change=)`.

It merges the settings as made before, as made now and as saved. With no change it touches nothing.
"""
