"""The message for a library that an integration needs, and that is not installed."""

from importlib.util import find_spec


def require_extra(integration: str, extra: str, *packages: str) -> None:
    """Raise ModuleNotFoundError, with the command that installs them, if packages are missing."""
    for package in packages:
        if find_spec(package) is None:
            raise ModuleNotFoundError(
                f"{integration} needs {package}; in stabgap's checkout, run: "
                f"pip install -c constraints.txt -e '.[{extra}]'",
                name=package,
            )
