"""A minute vision transformer with random weights, and the settings that fit methods to it."""

from timm.models import register_model
from timm.models.vision_transformer import VisionTransformer
from torch import nn

VIT = {
    "model.backbone": "timm/minute_vit",
    "model.pretrained": False,
    "model.width": None,
}
SETTINGS = {}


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
