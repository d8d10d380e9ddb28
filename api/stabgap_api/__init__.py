"""The ways in: REST routes, the dashboard and the command line."""
