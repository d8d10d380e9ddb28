"""The Ray actor around the library, and starting or joining Ray."""
