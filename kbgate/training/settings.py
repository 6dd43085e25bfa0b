"""The user's training settings. Their field names are the keys of a settings file and of a saved model."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.streams import read_toml
from kbgate.formatting import format_validation_error
from kbgate.model.backends import DEVICE_PATTERN
from kbgate.training import presets
from kbgate.training.hyperparameters import serialize_hyperparameters

EncoderName = Literal["cls", "mean", "textcnn", "bilstm", "birnn-attention", "han", "multihead", "transformer"]
FusionName = Literal["none", "mention", "concat", "gtmu", "gtmu-context", "glu", "gtu", "gtru"]
PositiveCount = Annotated[int, Field(ge=1)]
LearningRate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, lt=1)]

_NETWORK_SETTINGS = (
    *(
        "backbone",
        "layers",
        "max_tokens",
        "epochs",
        "patience",
        "batch_size",
        "learning_rate",
        "backbone_learning_rate",
    ),
    *("dropout", "label_smoothing", "skip_easy_rows", "quantize", "use_inner_layer", "encoder", "gate_depth"),
    *("head_width", "type_dropout", "frozen_twin"),
)


class BaseSettings(BaseModel):
    """Settings common to all training, validated on construction. A preset supplies those that are not set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    device: Annotated[str, Field(pattern=DEVICE_PATTERN)] | None = None
    backbone: str | None = None
    layers: PositiveCount | None = None
    max_tokens: Annotated[int, Field(ge=8, le=512)] = 128
    epochs: PositiveCount | None = None
    patience: PositiveCount | None = None
    batch_size: PositiveCount = 32
    learning_rate: LearningRate = 2e-3
    backbone_learning_rate: LearningRate = 5e-5
    dropout: Probability = 0.1
    label_smoothing: Probability = 0.0
    target_precision: Annotated[float, Field(gt=0, lt=1)] = 0.95
    out_of_scope: tuple[str, ...] = ()
    skip_easy_rows: bool = True
    quantize: bool = False

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            message, details = format_validation_error(error, type(self).model_fields)[0], error.errors()[0]
            suffix = "" if details["type"] == "extra_forbidden" else f" Got {details['input']!r}."
            raise KbgateError(f"Setting {message}{suffix}") from None

    @classmethod
    def from_toml(cls, path: PathLike | None, **overrides: Any) -> Self:
        """Read the TOML file at ``path``, if any, and apply the ``overrides`` that are not None."""
        overrides = {name: value for name, value in overrides.items() if value is not None}
        settings = cls(**overrides)  # validated first, so that an invalid override is not attributed to the file
        if path is None:
            return settings
        stored = read_toml(path, "Write one `key = value` on each line.")
        try:
            return cls(**stored | overrides)
        except KbgateError as error:
            raise KbgateError(f"{path}: {error}") from error

    def with_overrides(self, **overrides: Any) -> Self:
        """Return a copy with ``overrides`` applied."""
        return type(self)(**self.model_dump(exclude_unset=True) | overrides)

    def with_defaults(self, defaults: presets.SettingValues) -> Self:
        """Return a copy that takes each unset value from ``defaults``."""
        return type(self)(**defaults | self.model_dump(exclude_unset=True, exclude_none=True))

    def _reject_unused(self, names: Iterable[str], cause: str, alternative: str) -> None:
        """Reject each of the settings ``names`` that the user changed from its default, since it has no effect."""
        for name in names:
            if (value := getattr(self, name)) != type(self).model_fields[name].default:
                raise KbgateError(
                    f"{cause}, so it cannot use {name} = {value!r}. Remove that setting, or {alternative}."
                )

    def to_json(self) -> dict[str, Any]:
        """Return every setting, and the fixed hyperparameters under the key ``hyperparameters``."""
        return self.model_dump(mode="json") | {"hyperparameters": serialize_hyperparameters()}


class Settings(BaseSettings):
    """Settings for a single-task model. docs/training.md describes each."""

    preset: Literal["accurate", "fast", "paper"] = "accurate"
    fine_tune: bool = True
    use_inner_layer: bool = False
    encoder: EncoderName = "mean"
    fusion: FusionName = "mention"
    gate_depth: Annotated[int, Field(ge=1, le=5)] = 3
    head_width: Annotated[int, Field(ge=0)] = 0
    type_dropout: Probability = 0.0
    frozen_twin: bool = False

    def resolve_preset(self, language: str, row_count: int = 0) -> Self:
        """Apply the preset's defaults for ``row_count`` rows in ``language``, and reject incompatible settings."""
        if self.preset == "fast":
            names = _NETWORK_SETTINGS + ("fusion",) * (self.fusion != "none")
            self._reject_unused(names, "The fast preset has no transformer", "pass --preset accurate or paper")
            return self
        explicit = self.model_dump(exclude_unset=True, exclude_none=True)
        if self.preset == "accurate":
            resolved = self.with_defaults(presets.get_accurate_defaults(language, row_count, explicit))
        else:
            fine_tune = explicit.get("fine_tune", self.encoder == "cls")
            resolved = self.with_defaults(presets.get_paper_defaults(language, fine_tune=fine_tune))
        if not resolved.fine_tune:
            self._reject_unused(["backbone_learning_rate"], "The backbone is frozen", "set fine_tune = true")
        if not resolved.fusion.startswith("gtmu"):
            self._reject_unused(["gate_depth"], f"The fusion is {resolved.fusion}", "pass --fusion gtmu")
        if resolved.fusion in ("mention", "none"):
            self._reject_unused(["type_dropout"], f"The fusion is {resolved.fusion}", "pass one of the paper's fusions")
        return resolved

    def get_ensemble_members(self) -> list[Self]:
        """Return the settings of each network whose logits are averaged."""
        return [self, self.with_overrides(**presets.FROZEN_MEMBER_OVERRIDES)] if self.frozen_twin else [self]


class JointSettings(BaseSettings):
    """Settings for a joint model of a language x task grid. docs/joint.md describes each."""

    preset: Literal["accurate", "paper"] = "accurate"
    alpha: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.01
    beta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.01
    balance: Annotated[float, Field(ge=0, le=1)] = 0.0
    word_width: PositiveCount = 128
    lstm_width: Annotated[int, Field(ge=2)] = 400

    @property
    def fine_tune(self) -> bool:
        """A joint network's backbone is never frozen."""
        return True

    @property
    def fusion(self) -> FusionName:
        """The preset determines how a joint model uses the KB."""
        return "gtmu" if self.preset == "paper" else "mention"

    def resolve_preset(self) -> Self:
        """Apply the preset's defaults, and reject incompatible settings."""
        if self.preset == "accurate":
            self._reject_unused(("word_width", "lstm_width"), "The accurate preset has no LSTM", "pass --preset paper")
            return self.with_defaults(presets.get_backbone_defaults("mul", self.backbone))
        if self.backbone:
            raise KbgateError("The joint paper preset uses word embeddings. Remove --backbone or --preset paper.")
        names = "layers", "backbone_learning_rate", "quantize"
        self._reject_unused(names, "The joint paper preset has no transformer", "pass --preset accurate")
        return self.with_defaults(presets.JOINT_PAPER_DEFAULTS)
