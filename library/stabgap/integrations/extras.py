"""The message for a library that an integration needs, and that is not installed."""

from importlib.util import find_spec

from stabgap.errors import how_to_install


def require_extra(integration: str, extra: str, *packages: str) -> None:
    """Raise ModuleNotFoundError, with the command that installs them, if packages are missing."""
    for package in packages:
        if find_spec(package) is None:
            message = f"{integration} needs {package}; {how_to_install(extra)}"
            raise ModuleNotFoundError(message, name=package)
