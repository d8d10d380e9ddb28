"""docs/tutorial.md, followed word for word."""

import re
import subprocess
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"


def follow(folder, environment, prefix=()):
    """Save its files, run its commands, and check what it says of their results."""
    text, shown = PAGE.read_text(), ""
    for name, content in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", text, re.S):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    for script in re.findall(r"```sh\n(.*?)```", text, re.S):
        command = [*prefix, "sh", "-ec", script]
        shown += subprocess.check_output(command, cwd=folder, env=environment, text=True)
    assert r"\toprule" in (folder / "table.tex").read_text()
    assert (folder / "gap.png").read_bytes().startswith(b"\x89PNG")

    # The first lines with six means are the table that the page shows and interprets.
    cells = r"^(replay|bonus \S+)" + r" +\*?(\S+) ± \S+" * 6 + "$"
    table = [[*map(float, row[1:])] for row in re.findall(cells, shown, re.M)[:3]]
    acc, drop, ltb, nmc_acc, _, _ = zip(*table, strict=True)
    assert drop[0] > 2 * drop[1] and drop[1] > drop[2]
    assert acc[1] == max(acc) and ltb[0] > ltb[1] > ltb[2]
    assert max(nmc_acc) - min(nmc_acc) < 5
