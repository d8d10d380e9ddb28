"""The modules that run a transformers model: each returns its blocks' outputs, and the features."""

import inspect
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

Pooling = Literal["mean", "first", "last", "max", "pooler"]

_PASS_TOKENS = 96
"""A further pass through the model costs a CPU about as much as so many more tokens."""


class Encoder(nn.Module):
    """One stage that lists an output for each block. The last is the features."""

    def __init__(self, model: nn.Module, pooling: Pooling, blocks: int) -> None:
        super().__init__()
        self.model, self.pooling, self.depth = model, pooling, blocks

    def extra_repr(self) -> str:
        return f"pooling={self.pooling}, blocks={self.depth}"

    def _outputs(self, mask: Tensor | None, **inputs: Any) -> list[Tensor]:
        output = self.model(**inputs, output_hidden_states=True, return_dict=True)
        earlier = output.hidden_states[-self.depth : -1]
        maps = [state if state.ndim == 4 else self._pooled(state, mask) for state in earlier]
        if self.pooling == "pooler":
            return [*maps, output.pooler_output.flatten(1)]
        final = output.last_hidden_state
        tokens = final.flatten(2).mT if final.ndim == 4 else final
        return [*maps, self._pooled(tokens, mask)]

    def _pooled(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Reduce examples × tokens × width to a vector for each example, ignoring the padding."""
        if self.pooling == "first":
            return tokens[:, 0]
        if mask is None:
            mask = torch.ones_like(tokens[..., 0], dtype=torch.bool)
        if self.pooling == "last":
            last = (mask.sum(1) - 1).clamp(min=0)
            return tokens.take_along_dim(last[:, None, None], 1)[:, 0]
        if self.pooling == "max":
            return tokens.masked_fill(~mask[..., None], -torch.inf).amax(1)
        total = tokens.float().masked_fill(~mask[..., None], 0).sum(1)
        return total / mask.sum(1, keepdim=True).clamp(min=1)


class ImageEncoder(Encoder):
    def __init__(self, model: Any, pooling: Pooling, blocks: int) -> None:
        super().__init__(model, pooling, blocks)
        self._channels = getattr(model.config, "num_channels", 3)
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = images.expand(-1, self._channels, -1, -1)
        return self._outputs(None, pixel_values=pixels, **self._options)


class BlockOutput(nn.Identity):
    """Where an analysis observes a block. Within the model, the outputs include the padding."""


class TextEncoder(Encoder):
    """Takes rows of tokens, in which a negative number is padding."""

    def __init__(self, model: Any, pooling: Pooling, blocks: int) -> None:
        super().__init__(model, pooling, blocks)
        # RoBERTa numbers the positions by this token, so not just any will do.
        self._pad: int = getattr(model.config, "pad_token_id", None) or 0
        self.blocks = nn.ModuleDict({str(n): BlockOutput() for n in range(1, blocks + 1)})

    def forward(self, x: Tensor) -> list[Tensor]:
        tokens = x.long()  # a network's blank example is of floats
        # Most of a batch is padding, which a CPU is spared. A GPU would wait for the lengths.
        outputs = self._by_length(tokens) if tokens.is_cpu else self.encode(tokens)
        return [block(out) for block, out in zip(self.blocks.values(), outputs, strict=True)]

    def encode(self, tokens: Tensor) -> list[Tensor]:
        """Pass these rows through the model together, with the padding that they have."""
        mask = tokens >= 0
        ids = tokens.masked_fill(~mask, self._pad)
        return self._outputs(mask, input_ids=ids, attention_mask=mask.long())

    def _by_length(self, tokens: Tensor) -> list[Tensor]:
        lengths, order = (tokens >= 0).sum(1).clamp(min=1).sort(stable=True)
        ends = [0, *group_ends(lengths.tolist())]
        groups = [self.encode(tokens[order[a:b], : lengths[b - 1]]) for a, b in pairwise(ends)]
        places = order.argsort()
        return [torch.cat(parts)[places] for parts in zip(*groups, strict=True)]


def group_ends(lengths: list[int]) -> list[int]:
    """Cut sorted lengths into groups, wherever the padding saved is worth another pass."""
    savings = [count * (lengths[-1] - length) for count, length in enumerate(lengths, 1)]
    if max(savings) <= _PASS_TOKENS:
        return [len(lengths)]
    cut = savings.index(max(savings)) + 1
    return [*group_ends(lengths[:cut]), *(cut + end for end in group_ends(lengths[cut:]))]
