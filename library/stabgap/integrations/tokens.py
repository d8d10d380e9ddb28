"""A language model's accuracy and loss on held-out text, over all of its tokens."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stabgap.errors import DataError
from stabgap.evaluation.model_reader import OutputPart, called, logits_in
from stabgap.evaluation.monitor_isolation import device_of, uncompiled

_IGNORED = -100
"""transformers' label for a token that is not scored, such as padding or a prompt."""


def holds_tokens(loader: Iterable[Any]) -> bool:
    """Return whether batches are text with a label for each token, or with no labels at all."""
    batch = next(iter(loader), None)
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return False
    labels = batch.get("labels", batch.get("label", batch["input_ids"]))
    return isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()


def token_scores(
    model: nn.Module, loader: Iterable[Any], part: OutputPart | None = None
) -> tuple[float, float]:
    """Return the share of tokens that a model predicts rightly, and its mean loss in nats.

    A causal model predicts each token from those before it. Any other is scored position by
    position. `part` says where the output has the logits.
    """
    device, right, loss, count = device_of(model), 0, 0.0, 0
    inner: Any = next((part for part in model.modules() if hasattr(part, "can_generate")), None)
    has_decoder = inner is not None and inner.config.is_encoder_decoder
    for batch in loader:
        inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}
        tokens, labels = inputs["input_ids"], inputs.get("labels")
        if inner is not None:
            causal = inner.can_generate() and not has_decoder
        else:
            causal = labels is None or _repeats(labels, tokens)
        if labels is None and not causal:
            raise DataError("tests has no labels, which this model needs; add them, or a collator.")
        if labels is None:
            padding = inputs.get("attention_mask", torch.ones_like(tokens)) == 0
            labels = tokens.masked_fill(padding, _IGNORED)
        if not has_decoder:  # which makes its own input from the labels
            inputs.pop("labels", None)
        with uncompiled():
            logits = logits_in(called(model, inputs), part)
        if logits.ndim != 3 or logits.shape[:2] != labels.shape:
            raise DataError(
                f"the model's logits have the shape {tuple(logits.shape)} for labels of the shape "
                f"{tuple(labels.shape)}, so they do not score each token; pass logits= or score=."
            )
        if causal:
            if "attention_mask" in inputs and inputs["attention_mask"].shape == labels.shape:
                # After padding on the left, a text's first token has nothing before it.
                labels = labels.masked_fill(inputs["attention_mask"].roll(1, 1) == 0, _IGNORED)
            logits, labels = logits[:, :-1], labels[:, 1:]
        # Text by text, since a copy of a whole batch's logits can be gigabytes.
        for scores, wanted in zip(logits, labels.to(logits.device), strict=True):
            right += int((scores.argmax(1) == wanted).sum())
            loss += float(F.cross_entropy(scores.float(), wanted, reduction="sum"))
            count += int((wanted != _IGNORED).sum())
    if not count:
        raise DataError("one of tests has no token to score; give it some text.")
    if math.isnan(loss):
        raise DataError("the model's logits hold NaN; has training diverged?")
    return right / count, loss / count


def _repeats(labels: Tensor, tokens: Tensor) -> bool:
    return labels.shape == tokens.shape and bool(((labels == tokens) | (labels == _IGNORED)).all())
