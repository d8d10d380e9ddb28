"""Settings, tables, the store, the dispatcher and reports."""
