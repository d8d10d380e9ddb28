"""A minute vision transformer with random weights, and the settings that fit methods to it."""

from timm.models import register_model
from timm.models.vision_transformer import VisionTransformer
from torch import nn

VIT = {
    "model.backbone": "timm/minute_vit",
    "model.pretrained": False,
    "model.width": None,
}
_FAST = VIT | {"training.lr": 0.03}
TRANSFORMER = {
    "simplecil": VIT | {"method.train_first_task": False},
    "aper": VIT | {"method.adapter_width": 4, "training.lr": 0.1},
    "ranpac": VIT | {"method.adapter_width": 4, "method.projection": 64, "training.lr": 0.1},
    "l2p": _FAST | {"method.pool": 4, "method.chosen": 2, "method.length": 1},
    "dualprompt": _FAST
    | {"method.general_blocks": 1, "method.expert_blocks": 1, "method.length": 1},
    "coda_prompt": _FAST | {"method.blocks": 2, "method.components": 2, "method.length": 1},
    "slca": _FAST,
    "inflora": _FAST | {"method.rank": 2},
    "ease": VIT | {"method.adapter_width": 4, "training.lr": 0.1},
    "sd_lora": _FAST | {"method.rank": 2},
}
COMPUTED_HEAD = ("simplecil", "aper", "ranpac")
"""These have no updates after the first task."""
SETTINGS = TRANSFORMER | {
    "fetril": {"method.later_epochs": 10},
    "pass": {"training.lr": 0.01, "method.distillation": 0.1, "method.prototypes": 1},
}


@register_model
def minute_vit(**_):
    """Two blocks of width 32, on four patches of a digit."""
    shape = {"embed_dim": 32, "depth": 2, "num_heads": 2, "mlp_ratio": 1, "num_classes": 0}
    model = VisionTransformer(img_size=8, patch_size=4, **shape)
    # With timm's small weights, the class token would hardly depend on the image.
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)
    return model
