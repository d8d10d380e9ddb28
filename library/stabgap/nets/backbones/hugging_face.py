"""Text and image encoders from transformers, by their name on the hub or from a folder.

A submitted spec is given the model's architecture, pooling and preprocessing, so a stored run and
an exported model need nothing more from the hub. No code that comes with a model is ever run.
"""

import functools
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import tenacity
import torch
from pydantic import Field, TypeAdapter, ValidationError, model_validator
from torch import nn

from stabgap import registry
from stabgap.errors import DataError, SpecError, StabgapError, how_to_install, is_rate_limit, some
from stabgap.nets.backbones.encoders import ImageEncoder, Pooling, TextEncoder
from stabgap.nets.net import Backbone
from stabgap.registry import register
from stabgap.spec.schema import Count, Label, names_file

PREFIX = "hf/"
_FIELD = "model.backbone"
_RECIPE = {
    "training.optimizer": "adamw",
    "training.lr": 5e-5,
    "training.weight_decay": 0.01,
    "training.batch_size": 32,
}
_DECIDING = (
    *("data.inputs", "data.max_tokens", "data.size", "data.mean", "data.std"),
    "model.pooling",
)
"""The stated keys that a model's defaults depend on."""
_MOST_TOKENS = 512
_RATE_LIMIT_SECONDS = 45
_NOT_ARCHITECTURE = re.compile(
    r"_.*|id2label|label2id|auto_map|\w*_implementation|quantization_config|transformers_\w*"
    r"|(torch_)?dtype|task_specific_params"
)
"""Keys of a config.json that name code to fetch, or that say nothing of the features."""
_POOLINGS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_SLOWER_IN_BF16 = ("efficientnet", "mobilenet_v1", "mobilenet_v2", "mobilevit")
"""Networks for phones. A CPU trains timm's versions of them more slowly in bf16."""
_BILINEAR = 2
"""Pillow's number for it."""


@register(PREFIX)
class HuggingFace(Backbone):
    """A text or image encoder of transformers, as hf/<owner>/<name> or hf/<folder>."""

    inputs, can_be_pretrained = ("images", "text"), True

    class Config(Backbone.Config):
        revision: Label | None = Field(None, description="The branch, tag or commit on the hub.")
        pooling: Pooling = Field(
            "mean",
            description="How tokens become features: `mean`, `first`, `last`, `max`, or the "
            "model's `pooler`. The model's configuration sets the default.",
        )
        blocks: int = Field(1, ge=1, le=1000, description="Its number of blocks. It is filled in.")
        architecture: dict[str, Any] = Field({}, description="Its config.json. It is filled in.")

        @model_validator(mode="after")
        def _brings_its_weights(self) -> Self:
            if isinstance(self.pretrained, str):
                raise ValueError(
                    f"an hf/ backbone brings its own weights; to use {self.pretrained}, name its "
                    "model or folder in model.backbone, and remove model.pretrained."
                )
            return self

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gains_from_bf16 = config.architecture.get("model_type") not in _SLOWER_IN_BF16

    @classmethod
    def first_defaults(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        # Most methods were published with SGD from scratch, at rates that would wreck an encoder.
        method = registry.find("method", stated["method.name"]).component
        for_pretrained = "training.backbone_lr_factor" in method.defaults
        return {"model.pretrained": True} | ({} if for_pretrained else _RECIPE)

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        _require_transformers()
        if stated.get("model.architecture"):  # the spec has been resolved before
            return {}
        source = stated[_FIELD].removeprefix(PREFIX)
        relevant = json.dumps({key: stated[key] for key in _DECIDING if key in stated}, default=str)
        try:
            with _as_data_error(source):
                folder = _folder(source, stated.get("model.revision"))
                return _defaults_of(source, folder, relevant, _version_of(folder))
        except DataError as error:
            raise SpecError(_FIELD, str(error).removeprefix(f"{_FIELD}: ")) from None

    @property
    def layers(self) -> int:
        return int(self.config.blocks)

    def tokenizer(self) -> str:
        """Return the model's whole tokenizer as JSON, which the library `tokenizers` reads."""
        source = self.config.backbone.removeprefix(PREFIX)
        with _as_data_error(source):
            folder = _folder(source, self.config.revision)
            return str(_tokenizer(folder, _version_of(folder)).backend_tokenizer.to_str())

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        options, text = self.config, not size
        source = options.backbone.removeprefix(PREFIX)
        with _as_data_error(source):
            config = _config(options.architecture, text=text)
            model = self._pretrained(source, config) if options.pretrained else _new_model(config)
        if options.pooling != "pooler" and _has_dense_pooler(model):
            model.pooler = None
        encoder = (TextEncoder if text else ImageEncoder)(model, options.pooling, options.blocks)
        try:
            with torch.no_grad():
                encoder.eval()(torch.zeros(1, channels, *size))
        except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
            limit = "data.max_tokens" if text else "data.size"
            raise DataError(
                f"{_FIELD}: {source} cannot encode this input ({_brief(error)}); "
                f"check {limit} and model.pooling."
            ) from None
        if isinstance(encoder, TextEncoder) and options.pretrained:
            _check_ignores_padding(source, encoder)
        return [encoder.train()]

    def _pretrained(self, source: str, config: Any) -> Any:
        from transformers import AutoModel

        folder = _with_weights(source, self.config.revision)
        if _architecture_in(folder) != self.config.architecture:
            raise DataError(
                f"model.architecture is not that of {source}, which may have changed; remove "
                "it, with model.blocks and model.pooling, or name a commit in model.revision."
            )
        model, loading = AutoModel.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU it would fetch kernels from the hub, and run their code
            output_loading_info=True,
        )
        # transformers would start these at random, with only a warning.
        unused = self.config.pooling != "pooler" and _has_dense_pooler(model)
        missing = [k for k in loading["missing_keys"] if not (unused and k.startswith("pooler."))]
        if missing:
            raise DataError(
                f"{_FIELD}: {source} has no weights for {some(sorted(missing), 4)}; choose another "
                "model.pooling if they are the pooler's. Code that comes with a model is never run."
            )
        self.notes = [
            f"Loaded {type(model).__name__} from {source}, with {self.layers} blocks and the "
            f"pooling `{self.config.pooling}`."
        ]
        return _encoder_of(model)


def _require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise SpecError(_FIELD, f"hf/ backbones need transformers; {how_to_install('hf')}")


@contextmanager
def _as_data_error(source: str) -> Iterator[None]:
    """Keep transformers' reports and progress bars out of the terminal, and name what failed."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except StabgapError:
        raise
    except Exception as error:  # the hub client's, or any of hundreds of models' own
        raise DataError(f"{_FIELD}: cannot load {source}: {_brief(error)}") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


# The model's files


def _folder(source: str, revision: str | None) -> Path:
    """Return the folder of a model's small files, which are fetched if it is on the hub."""
    if not names_file(source):
        return _downloaded(source, revision, ("*.json", "*.txt", "*.model"))
    if not (Path(source) / "config.json").is_file():
        raise DataError(
            f"{_FIELD}: this machine has no {source}/config.json; name the folder that "
            "`save_pretrained` or `hf download` wrote."
        )
    return Path(source)


def _with_weights(source: str, revision: str | None) -> Path:
    folder = _folder(source, revision)
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if not names_file(source):
            folder = _downloaded(source, revision, ("*.json", pattern))
        if any(folder.glob(pattern)):
            break
    return folder


@functools.lru_cache(maxsize=32)
@tenacity.retry(  # the hub's client repeats a refused request for a file, but not for their list
    retry=tenacity.retry_if_exception(is_rate_limit),
    wait=tenacity.wait_random_exponential(min=1, max=15),
    stop=tenacity.stop_before_delay(_RATE_LIMIT_SECONDS),
    reraise=True,
)
def _downloaded(source: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, revision=revision, allow_patterns=list(patterns)))


def _version_of(folder: Path) -> object:
    """Return what changes with a folder's files, as a key for what was read from them."""
    files = sorted([*folder.glob("*.*"), *folder.glob("1_Pooling/*")])
    return tuple((file.name, file.stat().st_mtime_ns) for file in files)


def _json_in(folder: Path, name: str) -> Any:
    file = folder / name
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _architecture_in(folder: Path) -> Any:
    return _only_architecture(_json_in(folder, "config.json"))


def _only_architecture(stated: Any) -> Any:
    if not isinstance(stated, dict):
        return stated
    kept = (key for key in stated if not _NOT_ARCHITECTURE.fullmatch(key))
    return {key: _only_architecture(stated[key]) for key in kept}


@functools.lru_cache(maxsize=4)
def _tokenizer(folder: Path, version: object) -> Any:
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise DataError(
            f"{_FIELD}: {folder} has no tokenizer; save it there with `save_pretrained`."
        )
    if _json_in(folder, "sentence_bert_config.json").get("do_lower_case"):
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
    return tokenizer


# The model


def _config(architecture: dict[str, Any], *, text: bool) -> Any:
    """Return transformers' configuration. Of a model with two towers, such as CLIP, it is one's."""
    from transformers import CONFIG_MAPPING

    kind = architecture.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING or kind == "timm_wrapper":
        raise DataError(
            f"{_FIELD}: the installed transformers has no model of the type {kind!r}, and code "
            "that comes with a model is never run; upgrade transformers, or for one of timm's "
            "models write timm/<name>."
        )
    config = CONFIG_MAPPING[kind].from_dict(_only_architecture(architecture))
    config = getattr(config, "text_config" if text else "vision_config", None) or config
    config.use_cache = False
    if hasattr(config, "mask_ratio"):  # MAE would hide most of each image
        config.mask_ratio = 0.0
    return config


def _new_model(config: Any) -> Any:
    from transformers import AutoModel

    return _encoder_of(AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False))


def _encoder_of(model: Any) -> Any:
    return model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model


def _has_dense_pooler(model: Any) -> bool:
    """Tell whether it has the layer of BERT and ViT that most checkpoints leave untrained."""
    return isinstance(getattr(getattr(model, "pooler", None), "dense", None), nn.Linear)


def _check_inputs(source: str, model: Any, *, text: bool) -> None:
    wanted, data = ("input_ids", "text") if text else ("pixel_values", "images")
    if model.main_input_name != wanted:
        raise DataError(
            f"{source} does not encode {data}, which the data is; choose one that does."
        )


def _check_ignores_padding(source: str, encoder: TextEncoder) -> None:
    with torch.no_grad():
        plain, padded = (
            encoder.encode(torch.tensor([tokens]))[-1] for tokens in ([5, 6, 7], [5, 6, 7, -1, -1])
        )
    if (plain - padded).norm() > 1e-3 * plain.norm():
        raise DataError(
            f"{_FIELD}: the features of {source} change with padding, so a text's result would "
            "depend on its batch; choose a model that masks its padding, as BERT does."
        )


# Pooling and preprocessing


@functools.lru_cache(maxsize=64)  # since every variant of a sweep asks
def _defaults_of(source: str, folder: Path, relevant: str, version: object) -> Mapping[str, Any]:
    stated, architecture = json.loads(relevant), _architecture_in(folder)
    text = stated.get("data.inputs") == "text"
    config = _config(architecture, text=text)
    with torch.device("meta"):
        model = _new_model(config)
    _check_inputs(source, model, text=text)
    usual = (
        _text_defaults(folder, config, stated) if text else _image_defaults(folder, model, stated)
    )
    blocks = len(getattr(config, "depths", ())) or getattr(config, "num_hidden_layers", 1)
    return usual | {
        "model.architecture": architecture,
        "model.blocks": blocks,
        "training.epochs": 3,
    }


def _stated_count(stated: Mapping[str, Any], key: str) -> int:
    """Return a stated whole number, or 0. Validation reports one that is unusable."""
    with suppress(KeyError, ValidationError):
        return TypeAdapter[int](Count).validate_python(stated[key])
    return 0


def _text_defaults(folder: Path, config: Any, stated: Mapping[str, Any]) -> dict[str, Any]:
    tokenizer = _tokenizer(folder, _version_of(folder))
    positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
    most = min(tokenizer.model_max_length, positions)
    if _stated_count(stated, "data.max_tokens") > most:
        raise SpecError("data.max_tokens", f"this model takes at most {most} tokens; lower it.")
    usual = _json_in(folder, "sentence_bert_config.json").get("max_seq_length") or _MOST_TOKENS
    pooling = stated.get("model.pooling") or _text_pooling(folder, config, tokenizer)
    return {"data.max_tokens": min(usual, most), "model.pooling": pooling}


def _text_pooling(folder: Path, config: Any, tokenizer: Any) -> str:
    """Pool as sentence-transformers is told to, or else as the model's own classifier would."""
    if listed := _json_in(folder, "1_Pooling/config.json"):
        chosen = [key for key, on in listed.items() if key.startswith("pooling_mode_") and on]
        modes = [re.sub("^pooling_mode_|_tokens?$", "", key) for key in chosen]
        mode = str(listed.get("pooling_mode") or " and ".join(modes))
        if mode not in _POOLINGS:
            raise SpecError("model.pooling", f"this model pools by {mode}; choose another way.")
        return _POOLINGS[mode]
    if "text_config" in _json_in(folder, "config.json") and "clip" in config.model_type:
        return "pooler"
    if tokenizer.cls_token is not None:
        return "first"
    return "mean" if getattr(config, "is_encoder_decoder", False) else "last"


def _image_defaults(folder: Path, model: Any, stated: Mapping[str, Any]) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    has_pooler = "MAE" not in type(model).__name__ and not _has_dense_pooler(model)
    usual: dict[str, Any] = {"model.pooling": "pooler" if has_pooler else "first"}
    if not any(folder.glob("*processor_config.json")):
        if all(f"data.{key}" in stated for key in ("size", "mean", "std")):
            return usual
        raise DataError(
            f"{folder} has no preprocessor_config.json; add it, or state data.size, data.mean "
            "and data.std."
        )
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    size, resize = _sizes(processor)
    if asked := _stated_count(stated, "data.size"):  # the same share is then cropped
        size, resize = asked, [round(side * asked / size) for side in resize]
    # The pixels reach us in 0 to 1, whatever factor the processor would have scaled them by.
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    normalizes = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalizes else ([0], [1])
    return usual | {
        "data.size": size,
        "data.resize": resize if len(resize) == 2 else resize[0],
        "data.crop_rounding": "down",
        "data.interpolation": "bilinear" if processor.resample == _BILINEAR else "bicubic",
        "data.mean": [round(value / scale, 8) for value in mean],
        "data.std": [round(value / scale, 8) for value in std],
    }


def _sizes(processor: Any) -> tuple[int, list[int]]:
    """Return the side of the input, and the shorter side or both sides that are scaled to first."""
    sides = processor.size
    shortest = sides.get("shortest_edge")
    if shortest and (share := getattr(processor, "crop_pct", None)):  # ResNet and ConvNeXt
        return shortest, [int(shortest / share)] if shortest < 384 else [shortest, shortest]
    resize = [shortest] if shortest else [sides["height"], sides["width"]]
    cropped = getattr(processor, "do_center_crop", False)
    return processor.crop_size["height"] if cropped else min(resize), resize
