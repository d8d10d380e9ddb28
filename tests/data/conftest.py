from support.encoders import tiny_bert, tiny_hub  # noqa: F401
from support.network import cache, host, hub_model, loopback_only  # noqa: F401
