"""Alembic's revisions. `stabgap db upgrade` applies them, and so does the service at its start."""

HEAD = "0003"
"""The newest revision, stated so that opening a current database need not import Alembic."""
