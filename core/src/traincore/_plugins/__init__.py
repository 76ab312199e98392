"""Hook specifications, and finding, configuring, checking and calling plugins.

A run has one `PluginManager`, and every hook call goes through it. Only named plugins are imported,
and a mistake in any of them is a `ConfigError` before the run touches the disk.
"""
