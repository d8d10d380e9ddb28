"""Fine-tuning with replay: the baseline of both papers, which the second calls Naive."""

from stabgap.methods.base import FirstTask, Method
from stabgap.registry import register


@register("finetune")
class Finetune(Method):
    """Cross-entropy on the new task's images and the exemplars."""

    uses_maps = False
    supports = ("task_labels", "shared_classes", "online")
    first_task = FirstTask("cross-entropy")
