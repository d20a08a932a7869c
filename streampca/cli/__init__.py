"""The `streampca` command."""
