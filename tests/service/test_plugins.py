"""A researcher's own file, through the service."""

import shutil
from pathlib import Path

import pytest

from stabgap import SpecError
from stabgap_service.db.database import Database
from stabgap_service.settings import Settings
from stabgap_service.submission import Submissions
from support.local_api import api
from support.processes import until
from support.runs import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "simplecil.py"
OWN = '''
import stabgap
from pydantic import Field
from torch import nn


@stabgap.register("flat")
class Flat(stabgap.Backbone):
    """One hidden layer."""

    class Config(stabgap.Backbone.Config):
        units: int = Field(8, ge=1)

    def build(self, channels, size):
        inputs = channels * size[0] * size[1]
        return [nn.Sequential(nn.Flatten(), nn.Linear(inputs, self.config.units))]
'''


@pytest.mark.slow
def test_plugins_are_swept_hashed_and_loaded_again_after_an_edit(start_service, tmp_path):
    method, backbone = Path(shutil.copy(EXAMPLE, tmp_path)), tmp_path / "backbone.py"
    backbone.write_text(OWN)
    service = start_service(plugins=f"{method},{backbone}")
    catalog = service.http.get("/v1/catalog").json()
    assert [entry["name"] for entry in catalog["methods"] if entry["plugin"]] == ["simplecil"]
    spec = tiny(method="simplecil", model="flat", sweep={"model.units": [4, 6]})
    del spec["memory"]
    with pytest.raises(SpecError, match=r"model\.units"):
        service.client.submit(spec | {"sweep": {"model.units": [0]}})
    experiment = service.finish(spec)
    assert experiment["status"] == "succeeded"
    hashes = service.client.run(1)["attempts"][0]["plugins"]
    assert set(hashes) == {"method simplecil", "backbone flat"}

    method.write_text(method.read_text() + "# edited\n")
    assert service.cli("seeds", 1, 1).returncode == 0
    assert service.client.wait(1)["status"] == "succeeded"
    edited = service.client.run(3)["attempts"][0]["plugins"]
    assert [name for name in hashes if edited[name] != hashes[name]] == ["method simplecil"]
    service.stop()

    method.unlink()  # reading a stored run needs no plug-in
    report = service.cli("report", 1)
    assert report.returncode == 0
    assert "plug-in" in report.stdout
    assert "failed to load" in service.cli("serve", "--port", 0).stderr


def test_a_plugin_that_hangs_at_import_is_named_and_reading_goes_on(tmp_path):
    plugin, gate, imports = (tmp_path / name for name in ("stuck.py", "gate", "imports"))
    plugin.write_text(
        f"import os, time\nwith open({str(imports)!r}, 'a') as file: file.write('once')\n"
        f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
    )
    with api(Settings(home=tmp_path, plugins=str(plugin), plugin_seconds=0.5)) as http:

        def post():
            return http.post("/v1/experiments", json={"data": "digits"})

        try:
            until(lambda: "line 3" in post().json()["detail"], "the plug-in to reach its loop")
            for refused in (post(), http.get("/v1/catalog")):
                assert refused.status_code == 503
                assert refused.json()["detail"].startswith(f"the plug-in {plugin}, now at line 3,")
            assert http.get("/v1/experiments").json()["items"] == []
        finally:
            gate.touch()
        until(lambda: post().is_success, "a slow plug-in to be taken after all")
    assert imports.read_text() == "once"


def test_a_service_beyond_loopback_keeps_paths_in_the_data_root(database, tmp_path):
    settings = database.settings.model_copy(update={"data_root": tmp_path})
    submissions = Submissions(Database(settings), confined=True)
    assert submissions.plan({"data": {"name": "image_folder", "path": "birds"}})
    for path in ("../birds", "/elsewhere", "~/birds"):
        with pytest.raises(SpecError, match="outside the data root"):
            submissions.plan({"data": {"name": "image_folder", "path": path}})
