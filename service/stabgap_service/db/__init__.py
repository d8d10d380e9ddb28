"""Connections, the schema's upkeep, and users' read-only SQL."""
