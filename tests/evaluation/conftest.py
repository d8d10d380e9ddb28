import stabgap.resolve.catalog  # noqa: F401
from support.threads import one_thread  # noqa: F401
