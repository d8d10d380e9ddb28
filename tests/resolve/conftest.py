from support.network import cache, host, hub_model, loopback_only  # noqa: F401
