"""Every field of a resolved run. docs/spec.md must list each with its default."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, field_validator, model_validator

from stabgap.spec.base import Section

MAX_EPOCHS = 100_000
MAX_PASSES = 1_000
MAX_ENTRIES = 64
FIRST_CLASSIFIERS = ("head", "nmc", "nmc_oracle")
"""The default list. A resolved spec holds these as bare names."""

# For what the data bounds in any case, such as images of a class.
Count = Annotated[int, Field(ge=1, le=100_000_000)]
Whole = Annotated[int, Field(ge=0, le=100_000_000)]
# For what multiplies a run's cost.
Epochs = Annotated[int, Field(ge=1, le=MAX_EPOCHS)]
EpochsOrZero = Annotated[int, Field(ge=0, le=MAX_EPOCHS)]
Passes = Annotated[int, Field(ge=1, le=MAX_PASSES)]
BatchSize = Annotated[int, Field(ge=1, le=1_000_000)]
Side = Annotated[int, Field(ge=1, le=4096)]
Seed = Annotated[int, Field(ge=0, le=2**63 - 1)]
Label = Annotated[str, Field(min_length=1, max_length=200)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Entry = str | dict[str, Any]
"""A classifier or metric: its name, or a mapping of its name and options."""
Analysis = Literal["probe", "cka", "tsne"]
Corruption = Literal["none", "gaussian_noise", "contrast", "pixelate", "impulse_noise", "blur"]
Schedule = Literal[
    "constant", "linear", "step", "cosine", "quarter_cosine", "polynomial", "restarts"
]

WEIGHT_FILES = (".safetensors", ".pt", ".pth", ".tar", ".ckpt", ".bin")
IMAGENET_STATISTICS = {"data.mean": [0.485, 0.456, 0.406], "data.std": [0.229, 0.224, 0.225]}


def _each_once(items: list[Any]) -> list[Any]:
    if len(set(items)) < len(items):
        raise ValueError("list each one once")
    return items


class DataConfig(Section):
    name: str = Field(description="The data set. With only `path`: by what is there.")
    path: str | None = Field(None, description="Its folder or file, from the data root.")
    download: bool = Field(True, description="Fetch a missing set, where torchvision can.")
    train_per_class: Count | None = Field(None, description="Keep the first N of each class.")
    test_per_class: Count | None = Field(None, description="Likewise, of the evaluated split.")
    validation: Share | None = Field(None, description="Share of training images held out.")
    test_fraction: Share = Field(0.2, description="Share held out when there is no test split.")
    split_seed: Seed = Field(0, description="Fixes those two stratified splits.")
    augment: Literal["none", "crop_flip", "resized_crop"] = Field(
        "none", description="Training augmentation. Both crops also flip."
    )
    randaugment: bool = Field(False, description="Also apply RandAugment to training images.")
    interpolation: Literal["bilinear", "bicubic"] = Field(
        "bilinear", description="Of all resizing."
    )
    size: Side | None = Field(None, description="The network's input side; null: arrays as stored.")
    pad: int = Field(0, ge=0, le=4096, description="Zero padding before a training crop.")
    resize: Side | tuple[Side, Side] | None = Field(
        None, description="Shorter side, or [height, width], before the centre crop to `size`."
    )
    mean: list[float] = Field([0.5], description="Normalisation: one value or three.")
    std: list[Positive] = Field([0.25], description="Likewise.")
    corruptions: list[Corruption] = Field([], description="One for each task after the first.")
    severity: int = Field(3, ge=1, le=5, description="Of the corruptions, 1 to 5.")
    skip_unreadable: bool = Field(False, description="Count and skip bad files instead of failing.")
    keep_overlap: bool = Field(
        False,
        description="Train on images that are also test or validation images. It is true for the "
        "named sets, which stay as they were published.",
    )
    legacy_reading: bool = Field(
        False,
        description="Read the files as release 0.1 did, with its guesses. The runs that it stored "
        "have this, so that they resume on the same data.",
    )
    loading: Literal["auto", "hold", "stream", "prescaled"] = Field(
        "auto", description="Decode image files once, or at every use."
    )

    @field_validator("mean", "std")
    @classmethod
    def _per_channel(cls, values: list[float]) -> list[float]:
        if len(values) not in (1, 3):
            raise ValueError("give one value, or one for each of red, green and blue")
        return values

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.resize is not None:
            least = self.resize if isinstance(self.resize, int) else min(self.resize)
            if self.size is None or least < self.size:
                raise ValueError(f"resize={self.resize} needs a data.size of {least} or less.")
        return self


class Scenario(Section):
    name: str = Field("class", description="The scenario. Its own options stand beside it.")
    tasks: Count | None = Field(None, description="Null: 5, or half the classes if that is fewer.")
    sizes: list[Count] | None = Field(None, min_length=1, description="Classes in each task.")
    first_task_classes: Count | None = Field(None, description="A larger first of the `tasks`.")
    classes: Count | None = Field(None, description="Use only the first N classes of the order.")
    stop_after_task: Count | None = Field(None, description="End the run early.")
    class_order: Literal["natural", "shuffled", "icarl"] | list[int | str] = Field(
        "natural", description="Or a list of names or numbers, which may leave classes out."
    )

    @model_validator(mode="after")
    def _one_split(self) -> Self:
        if self.sizes and (self.first_task_classes or self.tasks not in (None, len(self.sizes))):
            raise ValueError("sizes fixes the split alone; remove tasks and first_task_classes.")
        return self


def names_file(source: str) -> bool:
    """Whether `model.pretrained` is a file by its form alone."""
    return source.startswith(("/", "./", "../", "~")) or source.lower().endswith(WEIGHT_FILES)


class ModelConfig(Section):
    backbone: str = Field("resnet18", description="The feature extractor.")
    pretrained: bool | str = Field(
        False, description="True for the backbone's usual weights, a hub model, or a file."
    )
    weights_key: str | None = Field(
        None, description="Which of a checkpoint's sets of weights to load, where several fit."
    )
    head: Literal["linear", "cosine", "lsc"] = Field("linear", description="The classifier head.")
    head_init: Literal["random", "zeros"] = Field("random", description="Of a linear head.")
    head_bias: bool = Field(True, description="Whether a linear head has a bias.")
    head_scale: Positive | None = Field(
        None, description="Fixed scale of a cosine or LSC head; null learns it, from 1."
    )
    proxies: int = Field(10, ge=1, le=1000, description="Per class, in an LSC head.")

    @field_validator("pretrained")
    @classmethod
    def _names_weights(cls, source: bool | str) -> bool | str:
        if isinstance(source, bool) or names_file(source):
            return source
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise ValueError(
                "give true, a hub model such as timm/resnet18.a1_in1k, "
                f"or a file that starts with ./ or ends in one of {' '.join(WEIGHT_FILES)}"
            )
        return source

    @property
    def weights_file(self) -> str | None:
        source = self.pretrained
        return source if isinstance(source, str) and names_file(source) else None

    @model_validator(mode="after")
    def _has_checkpoint(self) -> Self:
        if self.weights_key is not None and not isinstance(self.pretrained, str):
            raise ValueError("weights_key chooses within a checkpoint; name one in pretrained.")
        return self

    @model_validator(mode="after")
    def _has_direction(self) -> Self:
        if self.head != "linear" and self.head_init == "zeros":
            raise ValueError(f"a {self.head} head cannot start at zero; use head_init: random.")
        return self


class MethodConfig(Section):
    name: str = Field("finetune", description="The method. Its own options stand beside it.")


class MemoryConfig(Section):
    total: Whole | None = Field(None, description="Exemplars shared by all classes; 0 for none.")
    per_class: Whole | Literal["all"] | None = Field(
        None,
        description="Exemplars of each class, or `all`. It is 20 by default for a method that replays.",
    )
    selection: Literal["random", "herding", "first", "reservoir", "balanced"] = Field(
        "random", description="How exemplars are chosen."
    )
    rounding: Literal["floor", "ceil"] = Field("floor", description="Of total ÷ classes.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.total is not None and self.per_class is not None:
            raise ValueError("total and per_class cannot both be set; remove one.")
        if self.streams and (self.empty or self.per_class == "all"):
            raise ValueError(
                "a reservoir has a fixed size; set memory.total or memory.per_class to a number "
                "above 0."
            )
        return self

    @property
    def streams(self) -> bool:
        """It is offered images as they come. Other memories are chosen at a task's end."""
        return self.selection in ("reservoir", "balanced")

    @property
    def empty(self) -> bool:
        return not (self.total or self.per_class)


class Training(Section):
    epochs: Epochs = Field(20, description="Per task.")
    first_task_epochs: Epochs | None = Field(None, description="If the first task differs.")
    batch_size: int = Field(128, ge=2, le=1_000_000, description="Images in a batch.")
    online: bool = Field(False, description="One pass, with no use of the tasks' boundaries.")
    updates_per_batch: Passes = Field(1, description="Each with new augmentation and replay.")
    optimizer: Literal["sgd", "adam", "adamw"] = Field(
        "sgd", description="Made anew for every phase."
    )
    lr: Positive = Field(0.05, description="Peak learning rate.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Of SGD.")
    weight_decay: float = Field(5e-4, ge=0, description="On every trained parameter.")
    schedule: Schedule = Field("cosine", description="Of the rate, stepped each epoch.")
    warmup_epochs: EpochsOrZero = Field(0, description="Linear rise at the start of `epochs`.")
    milestones: list[Count] | None = Field(
        None, description="Of `step`, from the warm-up's end; null: at 50% and 75%."
    )
    gamma: float = Field(0.1, gt=0, le=1, description="Factor at each milestone.")
    power: Positive = Field(0.9, description="Of `polynomial`.")
    backbone_lr_factor: Positive = Field(1.0, description="Slow Learner: backbone ÷ head rate.")
    head_warmup_epochs: EpochsOrZero = Field(
        0, description="Train a new task's head rows alone first."
    )
    head_warmup_lr: Positive = Field(0.1, description="Their rate.")
    clip_norm: Positive | None = Field(None, description="Largest gradient norm.")
    clip_value: Positive | None = Field(None, description="Largest gradient element.")
    softmax: Literal["seen", "new"] = Field(
        "seen", description="The classes whose logits the default loss covers."
    )
    precision: Literal["auto", "fp32", "tf32", "bf16"] = Field(
        "auto", description="Auto: bf16 on a GPU."
    )
    speedups: bool = Field(
        True, description="Faster forms of convolution, and malloc settings that keep freed memory."
    )
    deterministic: bool = Field(False, description="Only deterministic GPU kernels; slower.")
    compile: bool = Field(
        False, description="Compile the backbone's training pass; CUDA graphs on a GPU."
    )
    checkpoint_seconds: float = Field(60, ge=0, description="Least time between checkpoints.")


class Evaluation(Section):
    classifiers: list[Entry] = Field(
        list(FIRST_CLASSIFIERS), min_length=1, description="Each a name, or a mapping with options."
    )
    metrics: list[Entry] = Field([], description="Taken of every classifier's scores.")
    ema_decay: float = Field(
        0.99, ge=0, lt=1, description="Share of the averaged weights kept at each update."
    )
    split: Literal["test", "validation"] = Field("test", description="The images scored.")
    every_epochs: Count = Field(1, description="A task's end is always evaluated.")
    from_task: Count = Field(1, description="Earlier tasks are evaluated at their end only.")
    first_steps: Whole = Field(0, description="Also evaluate after a task's first N updates.")
    every_steps: Whole = Field(0, description="Also evaluate after every Nth update; 0: never.")
    step_test_per_class: Count = Field(50, description="Images scored in the step series.")
    step_train_per_class: Count | None = Field(
        None, description="Most images behind a prototype in the step series; null is all."
    )


class AnalysisOptions(Section):
    probe_recipe: Literal["cached", "paper"] = Field(
        "cached", description="Fit on features extracted once, or by SGD on augmented images."
    )
    probe_epochs: Epochs = Field(60, description="Of the `paper` recipe.")
    cka_batch_size: int = Field(256, ge=4, le=8192, description="Images in a CKA batch.")
    cka_passes: Passes = Field(10, description="Shuffled passes over the images.")
    tsne_classes: Count = Field(5, description="Classes of the last task to embed.")
    tsne_images: Count = Field(20, description="Images of each.")


class Resources(Section):
    gpus: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = Field(
        "auto", description="0, 1 or a fraction. Auto: 1 if the cluster has a GPU."
    )
    cpus: Literal["auto"] | Annotated[int, Field(ge=1, le=4096)] = Field(
        "auto", description="Also the thread count. Auto: 1 for tiny backbones, else up to 4."
    )

    @field_validator("gpus")
    @classmethod
    def _reservable(cls, gpus: str | float) -> str | float:
        if isinstance(gpus, float) and 0 < gpus < 0.01:
            raise ValueError("the smallest share of a GPU is 0.01")
        return gpus


class RunSpec(Section):
    """One variant with one seed and every default filled in; itself a valid spec."""

    name: Label | None = Field(None, description="The experiment's name.")
    tags: list[Label] = Field([], max_length=100, description="Words to find it by.")
    data: SerializeAsAny[DataConfig]
    scenario: SerializeAsAny[Scenario]
    model: SerializeAsAny[ModelConfig]
    method: SerializeAsAny[MethodConfig]
    memory: MemoryConfig
    training: Training
    evaluation: Evaluation
    analysis: Annotated[list[Analysis], AfterValidator(_each_once)] = Field(
        [], description="Run after training, on each task's weights."
    )
    analysis_options: AnalysisOptions
    keep_weights: Literal["all", "last", "none"] = Field("all", description="Of each task's end.")
    seeds: list[Seed] = Field([0], description="One run for each, in every variant.")
    resources: Resources
    priority: int = Field(0, ge=-1_000_000, le=1_000_000, description="Higher starts first.")

    @property
    def seed(self) -> int:
        return self.seeds[0]


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in RunSpec.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
