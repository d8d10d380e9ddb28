"""Every field of a spec."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, field_validator, model_validator

from stabgap.spec.section import Section, as_word

MAX_EPOCHS = 100_000
MAX_PASSES = 1_000
MAX_ENTRIES = 64
FIRST_CLASSIFIERS = ("head", "nmc", "nmc_oracle")
"""The default list. A resolved spec holds these as bare names."""

# For what the data bounds in any case, such as examples of a class.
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
NameOrOptions = str | dict[str, Any]
"""A classifier, metric or optimiser: its name, or a mapping of its name and options."""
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
    name: str = Field(
        description="The data set. If you give only `path`, stabgap picks the reader that fits the "
        "files there."
    )
    path: str | None = Field(
        None,
        description="The data's folder or file. Relative paths start at `STABGAP_DATA_ROOT`; `~` "
        "is the user's home on the machine that trains. Null: a folder named after the "
        "set.",
    )
    download: bool = Field(True, description="Fetch a missing set that can be downloaded.")
    train_per_class: Count | None = Field(
        None, description="Keep the first N training examples of each class, in file order."
    )
    test_per_class: Count | None = Field(
        None,
        description="Keep the first N scored examples of each class, whether test or validation.",
    )
    validation: Share | None = Field(
        None, description="Share of the training examples to hold out, between 0 and 1."
    )
    test_fraction: Share = Field(
        0.2,
        description="Share of the examples held out for testing, when the data has no test split.",
    )
    split_seed: Seed = Field(
        0,
        description="Fixes which examples are held out for validation and testing, and the "
        "corruptions' noise, whatever the run's seed.",
    )
    augment: Literal["none", "crop", "crop_flip", "resized_crop"] = Field(
        "none",
        description="How training images are augmented: `none`, `crop`, `crop_flip` or "
        "`resized_crop`, which also flips.",
    )
    brightness: float = Field(
        0.0,
        ge=0,
        le=1,
        description="Also multiply each training image's pixels by a random factor, which differs "
        "from 1 by at most this.",
    )
    randaugment: bool = Field(False, description="Also apply RandAugment to training images.")
    interpolation: Literal["bilinear", "bicubic"] = Field(
        "bilinear",
        description="`bilinear` or `bicubic`, for all scaling. Pretrained weights bring their own.",
    )
    size: Side | None = Field(
        None,
        description="Side of the network's input. Null: as the set stores its images, or 224 for "
        "files of any size.",
    )
    pad: int = Field(
        0, ge=0, le=4096, description="Black pixels added on each side before a training crop."
    )
    grey: bool = Field(
        False,
        description="Give the network one grey channel. It is true for MNIST and Fashion-MNIST, so "
        "that their image files train the same network as their IDX files.",
    )
    border: int = Field(
        0,
        ge=0,
        le=4096,
        description="Black pixels added on each side of every input, beyond `size`. With 2, "
        "MNIST's digits are 32×32.",
    )
    resize: Side | tuple[Side, Side] | None = Field(
        None,
        description="What an image is scaled to before the centre crop to `size`: its shorter "
        "side, or [height, width].",
    )
    crop_rounding: Literal["nearest", "down"] = Field(
        "nearest",
        description="Where the centre crop starts if that falls between two pixels: `nearest`, as "
        "in torchvision, or `down`, as in transformers.",
    )
    mean: list[float] = Field(
        [0.5],
        description="Subtracted from pixels in 0 to 1: one value, or one for each of red, green "
        "and blue.",
    )
    std: list[Positive] = Field(
        [0.25], description="The pixels are divided by this, after `mean` is subtracted."
    )
    corruptions: list[Corruption] = Field(
        [], description="A corruption for each task after the first."
    )
    severity: int = Field(3, ge=1, le=5, description="Strength of the corruptions, 1 to 5.")
    skip_unreadable: bool = Field(False, description="Count and skip bad files instead of failing.")
    keep_overlap: bool = Field(
        False,
        description="Train on examples that are also test or validation examples. It is true for "
        "the named sets, which stay as they were published.",
    )
    legacy_reading: bool = Field(
        False,
        description="Read the files as release 0.1 did, with its guesses. The runs that it stored "
        "have this, so that they resume on the same data.",
    )
    loading: Literal["auto", "hold", "stream", "prescaled"] = Field(
        "auto", description="How image files reach the network: `hold`, `stream` or `prescaled`."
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


class ScenarioConfig(Section):
    name: str = Field(
        "class",
        description="The scenario, which divides the data into tasks: `class`, `task`, `domain`, "
        "`homogeneous`, `blurry` or a plug-in's.",
    )
    tasks: Count | None = Field(
        None,
        description="Number of tasks. Null: 5, or half the classes, rounded up, if that is fewer; "
        "2 for `homogeneous`.",
    )
    sizes: list[Count] | None = Field(
        None,
        min_length=1,
        description="Classes in each task, such as `[50, 25, 25]`, in place of `tasks`. They must "
        "add up to the number of classes.",
    )
    first_task_classes: Count | None = Field(
        None,
        description="Classes in the first task, which counts among `tasks`. The other classes are "
        "split evenly.",
    )
    classes: Count | None = Field(
        None, description="Use only the first N classes of `class_order`."
    )
    stop_after_task: Count | None = Field(
        None,
        description="End the run after this task. The classes are still divided as if all tasks "
        "were trained.",
    )
    class_order: Literal["natural", "shuffled", "icarl"] | list[int | str] = Field(
        "natural",
        description="The order in which classes arrive: `natural` (the set's own), `shuffled` (by "
        "the run's seed), `icarl` (iCaRL's: NumPy's permutation for seed 1993), or a "
        "list.",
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
        False,
        description="`true` for the backbone's usual weights, a model on the Hugging Face hub, or "
        "a file or folder.",
    )
    weights_key: str | None = Field(
        None, description="Which of a checkpoint's sets of weights to load, where several fit."
    )
    head: Literal["linear", "cosine", "lsc"] = Field(
        "linear",
        description="The last layer: `linear`, `cosine` (scores are scaled cosines between "
        "features and class weights) or `lsc` (PODNet's local similarity classifier, "
        "LSC).",
    )
    init: Literal["usual", "torch", "xavier"] = Field(
        "usual",
        description="How the convolutions and linear layers of a backbone without pretrained "
        "weights start: as is `usual` for it, by `torch`'s default for each layer, or `xavier` "
        "(uniform, with zero biases).",
    )
    head_init: Literal["random", "zeros", "xavier", "lecun"] = Field(
        "random",
        description="How a linear head's weights start: `random` (torch's default), `zeros`, or "
        "uniform with zero biases, by the rule of `xavier` or `lecun`.",
    )
    head_classes: Literal["seen", "all"] = Field(
        "seen",
        description="`seen`: the head gains rows with each task. `all`: it has every class's row "
        "from the start, and the loss covers them. Predictions are among the classes seen.",
    )
    head_bias: bool = Field(True, description="Whether a linear head has a bias.")
    head_scale: Positive | None = Field(
        None,
        description="Fixed factor on the scores of a cosine or LSC head. Null: it is learned, "
        "starting from 1.",
    )
    proxies: int = Field(
        10, ge=1, le=1000, description="Weight vectors for each class, in an LSC head."
    )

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
    def _starts_one_way(self) -> Self:
        if self.pretrained and self.init != "usual":
            raise ValueError(f"init: {self.init} would discard the pretrained weights; remove it.")
        return self

    @model_validator(mode="after")
    def _has_direction(self) -> Self:
        if self.head != "linear" and self.head_init == "zeros":
            raise ValueError(f"a {self.head} head cannot start at zero; use head_init: random.")
        return self


class MethodConfig(Section):
    name: str = Field(
        "finetune",
        description="The method. `finetune` is plain replay: cross-entropy on the new images and "
        "the memory. A method's own options stand beside it, as in `{name: lwf, "
        "strength: 3}`.",
    )


class MemoryConfig(Section):
    total: Whole | None = Field(
        None, description="Exemplars in all, divided among the classes; 0 for none."
    )
    per_class: Whole | Literal["all"] | None = Field(
        None,
        description="Exemplars of each class, or `all`; a reservoir holds this many times the "
        "run's classes. With neither size set, a method that replays keeps 20. Setting "
        "both is refused.",
    )
    selection: Literal["random", "herding", "first", "by_task", "reservoir", "balanced"] = Field(
        "random",
        description="How exemplars are chosen: `random`, `herding` or `first` (in file order), "
        "which choose for each class at a task's end; `by_task`, an equal random share of every "
        "task; or `reservoir` or `balanced`, which take examples as they come.",
    )
    oversample: bool = Field(
        False,
        description="Where exemplars are shuffled among the task's examples, repeat them until "
        "they are about as many as those.",
    )
    rounding: Literal["floor", "ceil"] = Field(
        "floor",
        description="How a class's quota, `total` ÷ classes seen, is rounded: `floor` or `ceil`. "
        "`ceil` can exceed the total.",
    )

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.total is not None and self.per_class is not None:
            raise ValueError("total and per_class cannot both be set; remove one.")
        if self.selection == "by_task" and self.per_class == "all":
            raise ValueError("by_task shares out a fixed size; remove it, or give a number.")
        if self.streams and (self.empty or self.per_class == "all"):
            raise ValueError(
                "a reservoir has a fixed size; set memory.total or memory.per_class to a number "
                "above 0."
            )
        return self

    @property
    def streams(self) -> bool:
        """Whether the memory takes examples as they come. Others choose at a task's end."""
        return self.selection in ("reservoir", "balanced")

    @property
    def empty(self) -> bool:
        return not (self.total or self.per_class)


class Training(Section):
    epochs: Epochs = Field(20, description="Epochs of each task.")
    first_task_epochs: Epochs | None = Field(
        None, description="Epochs of the first task, if they differ."
    )
    first_task_milestones: list[Count] | None = Field(
        None, description="The `milestones` of the first task, if they differ."
    )
    first_task_weight_decay: Annotated[float, Field(ge=0)] | None = Field(
        None, description="The `weight_decay` of the first task, if it differs."
    )
    batch_size: int = Field(128, ge=2, le=1_000_000, description="Examples in a batch.")
    online: bool = Field(
        False,
        description="Train in one pass over the data, without being told where a task ends.",
    )
    updates_per_batch: Passes = Field(
        1,
        description="Updates on each batch, each with new augmentation and a new draw of "
        "exemplars. Each counts as a step.",
    )
    optimizer: NameOrOptions = Field(
        "sgd",
        description="`sgd`, `nesterov`, `adam`, `adamw`, `sam` or a plug-in's: a name, or a "
        "mapping with options, as in `{name: sam, rho: 0.1}`.",
    )
    optimizer_state: Literal["reset", "keep"] = Field(
        "reset",
        description="Whether momentum and Adam's averages start again at a task switch, or go on: "
        "`reset` or `keep`. Online runs keep them.",
    )
    lr: Positive = Field(0.05, description="Peak learning rate.")
    momentum: float = Field(0.9, ge=0, lt=1, description="The momentum of SGD.")
    weight_decay: float = Field(5e-4, ge=0, description="Weight decay on every trained parameter.")
    schedule: Schedule = Field(
        "cosine",
        description="How the learning rate changes in a task: `constant`, `linear`, `step`, "
        "`cosine`, `quarter_cosine`, `polynomial` or `restarts`.",
    )
    warmup_epochs: EpochsOrZero = Field(
        0,
        description="Epochs in which the rate rises linearly, before the schedule starts. They "
        "count among `epochs`.",
    )
    milestones: list[Count] | None = Field(
        None,
        description="Epochs, counted from the warm-up's end, at which the `step` schedule lowers "
        "the rate. Null: at 50% and 75% of the epochs. Stating them makes `step` the "
        "default schedule.",
    )
    gamma: float = Field(
        0.1, gt=0, le=1, description="The rate is multiplied by this at each milestone."
    )
    power: Positive = Field(0.9, description="Exponent of the `polynomial` schedule.")
    finish_restarts: bool = Field(
        True,
        description="Stretch the last cosine of the `restarts` schedule to end with the epochs. "
        "`false` cuts it off, unless they are a power of two.",
    )
    backbone_lr_factor: Positive = Field(
        1.0,
        description="The backbone's learning rate as a share of the head's, as in the Slow Learner "
        "method.",
    )
    head_warmup_epochs: EpochsOrZero = Field(
        0,
        description="Epochs that train only the head's weights for the new classes, before each "
        "task but the first. They are not evaluated, and add nothing to the counts of "
        "epochs and steps.",
    )
    head_warmup_lr: Positive = Field(0.1, description="The learning rate of `head_warmup_epochs`.")
    shrink: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Shrink-and-perturb: each task but the first starts by multiplying the weights "
        "that it trains by this.",
    )
    perturb: float = Field(
        0.0,
        ge=0,
        description="The standard deviation of the Gaussian noise that is then added to them.",
    )
    clip_norm: Positive | None = Field(None, description="Clip the gradient's norm to this.")
    clip_value: Positive | None = Field(
        None, description="Clip each element of the gradient to this."
    )
    softmax: Literal["seen", "new"] = Field(
        "seen",
        description="The logits that the default loss covers. `seen`: those of all classes so far. "
        "`new`: an example of the new task is scored among the new classes only, and a "
        "replayed one among all. Some methods default to `new` when there is no "
        "memory, and some refuse it.",
    )
    freeze_old_rows: bool = Field(
        True,
        description="Under `softmax: new` without a memory, freeze the head's rows of earlier "
        "tasks. `false` lets weight decay shrink them.",
    )
    seed_by: Literal["epoch", "phase"] = Field(
        "epoch",
        description="What seeds an epoch's order and augmentation. `epoch`: its number in the "
        "task, so that variants of one seed are paired. `phase`: its phase's name and its number "
        "there, so that adding a phase leaves the other phases' batches as they were.",
    )
    micro_batch_size: Annotated[int, Field(ge=2, le=1_000_000)] | None = Field(
        None,
        description="Accumulate each batch's gradient from pieces of this many examples, to save "
        "memory. BatchNorm then normalises each piece alone, which changes the result.",
    )
    activation_checkpointing: bool = Field(
        False,
        description="Compute each block's activations again in the backward pass, to save memory. "
        "The result stays the same.",
    )
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = Field(
        "auto",
        description="`fp32`, `tf32`, `bf16` or `fp16`, for the backbone. TF32 is float32 whose "
        "products are rounded to 10 bits; only NVIDIA GPUs have it. Auto: bf16 on a GPU that has "
        "it, fp16 on an older one, and on a CPU bf16 if it has that and the backbone gains by it. "
        "A run keeps its first attempt's choice, and a variant's seeds share one.",
    )
    speedups: bool = Field(
        True,
        description="Use faster convolutions, and tell glibc's malloc to keep freed memory. The "
        "malloc setting lasts for the rest of the process, which is your own if you "
        "call `stabgap.train`. `false` does neither.",
    )
    deterministic: bool = Field(
        False, description="Use only deterministic GPU kernels, which is slower."
    )
    compile: bool = Field(
        False,
        description="Record the whole step and replay it, on a GPU as one CUDA graph. A step that "
        "cannot be replayed runs eagerly, and the log says why. It has never run on a GPU.",
    )
    checkpoint_seconds: float = Field(60, ge=0, description="Least time between checkpoints.")


class Evaluation(Section):
    classifiers: list[NameOrOptions] = Field(
        list(FIRST_CLASSIFIERS),
        min_length=1,
        description="The classifiers to evaluate: each a name, or a mapping of a name and its "
        "options.",
    )
    predictor: Label | None = Field(
        None,
        description="The classifier by which the method predicts, and by which reports and tuning "
        "rank it: a label in `classifiers`, or a name, which is added to them. Null: the head.",
    )
    metrics: list[NameOrOptions] = Field(
        [],
        description="Further metrics of every classifier's scores, each a name or a mapping with "
        "options.",
    )
    ema_decay: float = Field(
        0.99,
        ge=0,
        lt=1,
        description="Classifiers with `weights: ema` use an exponential moving average of the "
        "weights. This share of it is kept at each update.",
    )
    split: Literal["test", "validation"] = Field(
        "test", description="The examples that are scored: `test` or `validation`."
    )
    every_epochs: Count = Field(
        1, description="Evaluate after every Nth epoch. A task's end is always evaluated."
    )
    from_task: Count = Field(
        1, description="Tasks before this one are evaluated at their end only."
    )
    first_steps: Literal["auto"] | Whole = Field(
        "auto",
        description="The updates after a switch that the `step` series scores. Auto: 1, 2, 3, 4, "
        "6, 8, 12, 16 and so on, and then each evaluated epoch's end. N: each of a task's first "
        "N. 0: none, which is the default with `every_steps`.",
    )
    every_steps: Whole = Field(
        0,
        description="Extend the `step` series through the whole run: after every Nth update of a "
        "task.",
    )
    step_test_per_class: Literal["auto"] | Count = Field(
        "auto",
        description="Examples of each class in each task that the `step` series scores. Auto: up "
        "to 100, and about 5,000 in all. Where `first_steps` is a number, the default is 50.",
    )
    step_train_per_class: Literal["auto"] | Count | None = Field(
        "auto",
        description="Training examples of each class in each task that the `step` series fits "
        "classifiers on. Auto: up to 50, and about 5,000 in all. Null: all, which is the default "
        "where `first_steps` is a number.",
    )
    explain: bool = Field(
        False,
        description="Also find the statistics' part of each fall, the view `cause` and the "
        "gradients on old and new examples, in the `step` series or, without one, the `epoch` "
        "series. It takes further passes, and never changes training.",
    )

    @model_validator(mode="before")
    @classmethod
    def _with_a_stated_schedule(cls, stated: Any) -> Any:
        """Fill in the defaults that go with a step schedule of the user's own."""
        if not isinstance(stated, dict):
            return stated
        regular = str(stated.get("every_steps", 0)).strip() != "0"
        if as_word(stated.get("first_steps", 0 if regular else "auto")) == "auto":
            return stated
        return {"first_steps": 0, "step_test_per_class": 50, "step_train_per_class": None} | stated


class AnalysisOptions(Section):
    probe_recipe: Literal["cached", "paper"] = Field(
        "cached",
        description="`cached` fits the probe on features extracted once; `paper` trains it by SGD "
        "on augmented images, as the stability-plasticity paper does.",
    )
    probe_epochs: Epochs = Field(60, description="Epochs of the `paper` recipe.")
    cka_batch_size: int = Field(256, ge=4, le=8192, description="Examples in a CKA batch.")
    cka_passes: Passes = Field(10, description="Shuffled passes that CKA makes over the data.")
    tsne_classes: Count = Field(5, description="Classes of the last task that t-SNE draws.")
    tsne_images: Count = Field(20, description="Examples of each class that t-SNE draws.")


class Resources(Section):
    gpus: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = Field(
        "auto",
        description="GPUs for each run: 0, 1, or a share of one from 0.01. Auto: 1 if the cluster "
        "has a GPU.",
    )
    cpus: Literal["auto"] | Annotated[int, Field(ge=1, le=4096)] = Field(
        "auto",
        description="Cores to reserve, and the thread count. Auto: 1 for `small`, `lenet` and "
        "`mlp`, else at most 4; on a GPU, the run's share of the machine's cores, up "
        "to 16. That choice depends on the machines and never on their load, because "
        "results depend on the thread count.",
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
    tags: list[Label] = Field([], max_length=100, description="Words to find the experiment by.")
    data: SerializeAsAny[DataConfig]
    scenario: SerializeAsAny[ScenarioConfig]
    model: SerializeAsAny[ModelConfig]
    method: SerializeAsAny[MethodConfig]
    memory: MemoryConfig
    training: Training
    evaluation: Evaluation
    analysis: Annotated[list[Analysis], AfterValidator(_each_once)] = Field(
        [],
        description="Analyses of the features, run after training: any of `probe`, `cka` and "
        "`tsne`.",
    )
    analysis_options: AnalysisOptions
    keep_weights: Literal["all", "last", "none"] = Field(
        "all", description="Which tasks' final weights to store: `all`, `last` or `none`."
    )
    seeds: list[Seed] = Field(
        [0],
        description="Every variant is trained once with each of these seeds. `seed: 3` means "
        "`seeds: [3]`.",
    )
    resources: Resources
    priority: int = Field(
        0,
        ge=-1_000_000,
        le=1_000_000,
        description="Among the queued runs of one owner, the person who submitted them, a higher "
        "one starts first.",
    )

    @property
    def seed(self) -> int:
        return self.seeds[0]


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in RunSpec.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
