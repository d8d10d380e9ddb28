"""A researcher's own file, through the service."""

import shutil
from pathlib import Path

import pytest

from stabgap import ServiceError, SpecError
from stabgap_service.db.database import Database
from stabgap_service.submission import Submissions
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
def test_plugins_are_swept_hashed_and_refused_after_an_edit(start_service, tmp_path):
    method, backbone = Path(shutil.copy(EXAMPLE, tmp_path)), tmp_path / "own.py"
    backbone.write_text(OWN)
    service = start_service(plugins=f"{method},{backbone}")
    catalog = service.http.get("/v1/catalog").json()
    assert [own["name"] for own in catalog["methods"] if own["plugin"]] == ["simplecil"]
    spec = tiny(method="simplecil", model="flat", sweep={"model.units": [4, 6]})
    del spec["memory"]
    with pytest.raises(SpecError, match=r"model\.units"):
        service.client.submit(spec | {"sweep": {"model.units": [0]}})
    experiment = service.finish(spec)
    assert experiment["status"] == "succeeded"
    hashes = service.client.run(1)["attempts"][0]["plugins"]
    assert set(hashes) == {"method simplecil", "backbone flat"}

    method.write_text(method.read_text() + "# edited\n")
    with pytest.raises(ServiceError, match="restart the service"):
        service.client.submit(spec)
    service.stop()
    assert service.start().cli("seeds", 1, 1).returncode == 0
    assert service.client.wait(1)["status"] == "succeeded"
    service.stop()

    method.unlink()  # reading a stored run needs no plug-in
    report = service.cli("report", 1)
    assert report.returncode == 0
    assert "plug-in" in report.stdout
    assert "failed to load" in service.cli("serve", "--port", 0).stderr


def test_a_service_beyond_loopback_keeps_paths_in_the_data_root(database, tmp_path):
    settings = database.settings.model_copy(update={"data_root": tmp_path})
    submissions = Submissions(Database(settings), confined=True)
    assert submissions.plan({"data": {"name": "image_folder", "path": "birds"}})
    for path in ("../birds", "/elsewhere", "~/birds"):
        with pytest.raises(SpecError, match="outside the data root"):
            submissions.plan({"data": {"name": "image_folder", "path": path}})
