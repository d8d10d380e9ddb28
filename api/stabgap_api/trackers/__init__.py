"""Copying runs to other experiment trackers. Each has a module, and an extra of its name."""
