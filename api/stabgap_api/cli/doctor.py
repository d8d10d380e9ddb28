"""`stabgap doctor`"""

from collections import Counter

import typer

from stabgap_api.cli.output import print_json, say
from stabgap_api.cli.session import AsJson

_STYLES = {"warning": "yellow", "stop": "red"}


def doctor(as_json: AsJson = False) -> None:
    """Say what on this machine would stop or slow a run, and what to do about it.

    Exits 1 if something would stop one.
    """
    from stabgap_service.doctor.examine import examine

    found = []
    for topic, (level, text) in examine():
        found.append({"topic": topic, "level": level, "text": text})
        if not as_json:
            say(f"{level:<8} {topic:<10} {text}", _STYLES.get(level))
    counts = Counter(own["level"] for own in found)
    if as_json:
        print_json(found)
    else:
        verdict = "Mend each `stop` first" if counts["stop"] else "Nothing would stop a run"
        say(f"\n{verdict}. Warnings: {counts['warning']}.", "bold")
    if counts["stop"]:
        raise typer.Exit(1)
