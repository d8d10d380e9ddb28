"""Real servers for tests and benchmarks: the service, PostgreSQL and Ray."""
