"""APER (Zhou et al., 2024), in its adapter form: adapt on the first task, then merge and freeze."""

from collections.abc import Iterable, Sequence

from pydantic import Field

from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.simplecil import MeansAsRows
from stabgap.methods.task import Phase, Task
from stabgap.nets.adapters.vit import AdaptedAndPlain, check_vit, vit_of
from stabgap.nets.net import Net
from stabgap.registry import register
from stabgap.spec.schema import RunSpec

ADAPTING = NO_MEMORY | {
    "model.head": "cosine",
    "training.epochs": 20,
    "training.batch_size": 48,
    "training.lr": 0.01,
}


@register("aper")
class APER(MeansAsRows):
    """SimpleCIL on a transformer's adapted and pretrained features, concatenated."""

    supports = ("task_labels", "shared_classes")
    defaults = ADAPTING

    class Config(MeansAsRows.Config):
        adapter_width: int = Field(64, ge=1, le=4096, description="Hidden units of each adapter.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        net.extractor = AdaptedAndPlain(net, config.adapter_width)

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        check_vit(spec)
        super().check(spec, sizes)

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.net.frozen = not task.first
        if task.first:  # with zeros, which stay, so the head that trains reads the adapted half
            self.net.head.widen(self.net.head.dim)

    def phases(self, task: Task) -> Iterable[Phase]:
        if task.first:
            yield task.phase(self.all_but(vit_of(self.net).parameters()))
