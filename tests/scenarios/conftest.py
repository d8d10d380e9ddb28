from support.network import cache, host, hub_model, loopback_only  # noqa: F401
from support.threads import one_thread  # noqa: F401
