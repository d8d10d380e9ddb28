"""Weights go to, and come from, an artifact store that has no folders."""

from pathlib import Path

import pytest

STORED = Path(__file__).with_name("format-1") / "default-seed0"


@pytest.mark.slow
def test_import_bundle_and_delete_with_artifacts_in_s3(s3, open_site, tmp_path):
    site = open_site("home", artifacts="s3://folders/lab")
    site.cli("import", STORED)
    assert [Path(path).parent.name for path in s3.find("folders")] == ["run-1", "run-1"]
    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    for file in STORED.glob("weights-*"):
        assert (tmp_path / "bundle/default-seed0" / file.name).read_bytes() == file.read_bytes()
    site.cli("delete", 1, "--yes")
    assert not s3.find("folders")
