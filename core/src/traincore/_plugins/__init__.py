"""Finding, configuring, checking and calling plugins."""
