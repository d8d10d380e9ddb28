"""The REST API. A route parses, calls the store and returns."""
