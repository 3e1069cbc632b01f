"""The typed config of a training run."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from milepost.core.errors import UsageError
from milepost.core.ranks.group import place
from milepost.core.run.guard import Choice, Guard


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    # Tools that follow YAML 1.1 take 1e5 for text, and write it in quotes.
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value):
        return float(value)
    return value


def _limit(value: Any) -> Any:
    """A count of batches, or a fraction of them. All of them is None, so that 1.0 is never taken for 1."""
    value = _number(value)
    if not isinstance(value, int | float) or not (0 <= value <= 1 or (value > 0 and value % 1 == 0)):
        raise ValueError("Input should be a whole number of batches, or a fraction from 0.0 to 1.0")
    if isinstance(value, float) and value == 1:
        return None
    return value if 0 < value < 1 else int(value)


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Int = Annotated[int, Field(lt=2**63), BeforeValidator(_number)]
Float = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Count = Annotated[Int, Field(ge=0)]
PositiveInt = Annotated[Int, Field(gt=0)]
SamplerSteps = Annotated[Int, Field(gt=0, le=100_000)]  # A stored config could otherwise ask for all the memory.
PositiveFloat = Annotated[Float, Field(gt=0)]
NonNegativeFloat = Annotated[Float, Field(ge=0)]
Fraction = Annotated[Float, Field(ge=0, lt=1)]


def checked_number(value: Any, annotation: Any) -> Any:
    """Hold a plain `int` or `float` of a user's class to the same spellings as our own keys."""
    if annotation in (int, float, int | None, float | None):
        return _number(value)
    return value


class Section(BaseModel):
    """A group of config keys: typed, frozen, and closed to keys that it does not declare."""

    # A launch checks few of these classes, so each one's validator is built when it is first used.
    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), coerce_numbers_to_str=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _plain_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        return checked_number(value, cls.model_fields[str(info.field_name)].annotation)


# The keys of an optimizer's group that the built-in types take. The others are its class's name and its schedule.
OPTIMIZER_SETTINGS = ("lr", "betas", "eps", "momentum", "weight_decay", "trust_coefficient", "exclude")


class OptimizerConfig(Section):
    """An optimizer and the schedule of its learning rate. `_target_` names any optimizer class, in place of `type`."""

    target: Any = Field(default=None, alias="_target_")
    type: Literal["adam", "adamw", "sgd", "lars", "lamb"] = "adam"
    lr: NonNegativeFloat = 1e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 0.0
    trust_coefficient: PositiveFloat = 0.001  # LARS's η.
    # Patterns of the parameters that LARS and LAMB neither decay nor rescale. None: biases and norms.
    exclude: list[str] | None = None
    warmup_iter: Count = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    decay_iter: PositiveInt | None = None  # The step where the decay ends. A new run fills in its `max_iter`.
    final_lr_ratio: Annotated[Float, Field(ge=0, le=1)] = 0.0

    _arguments: dict[str, Any] = PrivateAttr(default_factory=dict)

    _any_case = field_validator("type", "decay", mode="before")(_lowered)

    @property
    def arguments(self) -> dict[str, Any]:
        """What was given for the constructor of `_target_`, unchecked. None of our defaults is among it."""
        if "lr" in self.model_fields_set:
            return {"lr": self.lr, **self._arguments}
        return dict(self._arguments)

    @model_validator(mode="wrap")
    @classmethod
    def _set_arguments_aside(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, Mapping) or values.get("_target_") is None:
            return handler(values)
        fields = {field.alias or name for name, field in cls.model_fields.items()}
        ours = (fields - set(OPTIMIZER_SETTINGS)) | {"lr"}  # Another class may mean something else by `eps`.
        config = handler({key: value for key, value in values.items() if key in ours and key != "type"})
        config._arguments = {key: value for key, value in values.items() if key not in ours}
        return config

    @model_serializer(mode="wrap")
    def _as_given(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Beside `_target_`, a default that was written down would read as a value that was set."""
        values = {key: value for key, value in handler(self).items() if key not in ("target", "_target_")}
        if self.target is None:
            return values
        schedule = {key: value for key, value in values.items() if key not in ("type", *OPTIMIZER_SETTINGS)}
        return {"_target_": self.target, **self.arguments, **schedule}

    @field_validator("exclude", mode="before")
    @classmethod
    def _one_pattern(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _excludes_only_where_it_acts(self) -> Self:
        if self.exclude is not None and self.type not in ("lars", "lamb"):
            raise UsageError(f"exclude is for the types lars and lamb, not {self.type}", keys=["exclude", "type"])
        return self


class MethodConfig(Section):
    """The `model` group of the config. Each method extends it with keys of its own.

    Attributes:
        net_optimizer: The settings of the optimizer and the schedule of `net`.
    """

    net_optimizer: OptimizerConfig = OptimizerConfig()


class DataConfig(Section):
    """The `dataloader_train` group."""

    path: str | None = None  # None: scikit-learn's digits.
    batch_size: PositiveInt = 64
    num_workers: Count = 0


class GuardConfig(Section):
    """The `trainer.guard` group: the arguments of a `Guard`. Without a `metric` there is none."""

    metric: str | None = None
    on_nan: Choice = Guard.on_nan
    on_spike: Choice = Guard.on_spike
    tries: PositiveInt = Guard.tries

    _any_case = field_validator("on_nan", "on_spike", mode="before")(_lowered)

    @model_validator(mode="after")
    def _has_metric(self) -> Self:
        is_default = (self.on_nan, self.on_spike, self.tries) == (Guard.on_nan, Guard.on_spike, Guard.tries)
        if self.metric is None and not is_default:
            raise ValueError("it has settings but no `metric`, such as loss/total_loss, and so would guard nothing")
        return self

    def build(self) -> Guard | None:
        if self.metric is None:
            return None
        return Guard(**self.model_dump())


class TrainerConfig(Section):
    """The `trainer` group."""

    max_iter: Count | None = 1000  # None by default if there is a `max_epochs`. With both, the earlier end counts.
    max_epochs: Count | None = None
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    limit_test_batches: int | float | None = None
    num_sanity_val_steps: Annotated[Int, Field(ge=-1)] = 0
    save_ckpt_iter: PositiveInt | None = 500
    save_ckpt_minutes: PositiveFloat | None = None
    ema_snapshot_iter: PositiveInt | None = None  # How often the power EMAs are stored for `milepost ema`.
    validation_iter: PositiveInt | None = 500
    logging_iter: PositiveInt = 100
    keep_last: PositiveInt | None = None
    keep_every: PositiveInt | None = None
    keep_best: Count = 1
    keep_first: bool = True
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"
    store_once: bool = False  # Whether checkpoints share the tensors that do not change, such as a teacher's.
    batch_size_global: PositiveInt | None = None
    grad_accum_rounds: PositiveInt = 1
    ddp: bool = False
    fsdp: bool = False
    device: str = "auto"
    deterministic: bool = True
    warm_start: str | None = None  # Weights that a new run's `net` starts from.
    resume_iter: Count = 0  # Added to the step in the EMA and CT schedules, to continue another model's.
    guard: GuardConfig = GuardConfig()
    callbacks: dict[str, dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _epochs_alone(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("max_epochs") is not None:
            return {"max_iter": None, **values}
        return values

    @model_validator(mode="after")
    def _has_steps(self) -> Self:
        if self.max_iter is None and self.max_epochs is None:
            raise UsageError("max_iter=None needs a max_epochs, or the run has no end", keys=["max_iter", "max_epochs"])
        if self.limit_train_batches == 0:
            raise UsageError("limit_train_batches=0 leaves an epoch no batch", keys=["limit_train_batches"])
        return self

    @field_validator("limit_train_batches", "limit_val_batches", "limit_test_batches", mode="before")
    @classmethod
    def _count_or_fraction(cls, value: Any) -> Any:
        return None if value is None else _limit(value)

    @field_validator("guard", mode="before")
    @classmethod
    def _as_group(cls, value: Any) -> Any:
        if isinstance(value, Guard):
            return vars(value)
        return {} if value is None else value

    @field_validator("callbacks", mode="before")
    @classmethod
    def _named(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            value = {f"callback_{index}": spec for index, spec in enumerate(value)}
        if isinstance(value, dict):
            return {name: spec for name, spec in value.items() if spec is not None}
        return {} if value is None else value

    _any_case = field_validator("best_mode", mode="before")(_lowered)

    @property
    def last_step(self) -> int:
        """Only the trainer's own config has one for certain, since it has counted the steps of `max_epochs`."""
        assert self.max_iter is not None
        return self.max_iter

    def validates_at(self, step: int) -> bool:
        return self.validation_iter is not None and (step % self.validation_iter == 0 or step == self.max_iter)


class StrategyConfig(Section):
    """The `strategy` group."""

    precision: Literal["fp32", "amp_bf16", "amp_fp16", "pure_bf16", "pure_fp16"] = "fp32"
    recompute: bool | list[str] = False  # True: the network's default blocks.
    qat: bool = False

    _any_case = field_validator("precision", mode="before")(_lowered)

    @field_validator("recompute", mode="before")
    @classmethod
    def _one_block(cls, value: Any) -> Any:
        is_name = isinstance(value, str) and value.lower() not in ("true", "false", "yes", "no", "on", "off")
        if is_name:
            return [value]
        return value or False


# A script may have a key of its own with such a name, as it could before these were labels. It is then no label.
LABEL_KEYS = ("notes", "group")


class Config(Section):
    """Everything that describes a training run."""

    name: str | None = None
    seed: Annotated[Count, Field(lt=2**32)] = 0
    tags: list[str] = Field(default_factory=list)
    notes: str | None = None
    group: str | None = None
    trainer: TrainerConfig = TrainerConfig()
    dataloader_train: DataConfig = DataConfig()
    strategy: StrategyConfig = StrategyConfig()
    model: SerializeAsAny[MethodConfig] = MethodConfig()

    @field_validator("tags", mode="before")
    @classmethod
    def _one_tag(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [tag.strip() for tag in value.split(",") if tag.strip()]
        if value is None:
            return []
        if isinstance(value, int | float):
            return [value]
        return value

    @model_validator(mode="after")
    def _split_global_batch(self) -> Self:
        wanted = self.trainer.batch_size_global
        micro = self.dataloader_train.batch_size
        _, ranks = place()
        if wanted is None and ranks == 1:
            return self
        # Among ranks it is always written down, so that a resume at another world size keeps it.
        wanted = wanted or micro * ranks * self.trainer.grad_accum_rounds
        if wanted % (micro * ranks):
            problem = f"trainer.batch_size_global={wanted} is not a multiple of dataloader_train.batch_size={micro}"
            if ranks > 1:
                problem += f" times {ranks} ranks"
            raise UsageError(problem, keys=["trainer.batch_size_global", "dataloader_train.batch_size"])
        split = {"batch_size_global": wanted, "grad_accum_rounds": wanted // (micro * ranks)}
        # The model is frozen, and a validator that runs in its constructor cannot return a copy.
        self.__dict__["trainer"] = self.trainer.model_copy(update=split)
        return self

    @property
    def global_batch(self) -> int:
        """The number of samples behind one step."""
        return self.trainer.batch_size_global or self.dataloader_train.batch_size * self.trainer.grad_accum_rounds
