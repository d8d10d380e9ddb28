"""Reading and changing what is stored. Functions work in the caller's transaction."""
