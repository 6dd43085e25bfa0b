"""The in-memory representation of a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kbgate.model.calibration import Calibration
from kbgate.model.entity_rules import EntityRules
from kbgate.model.linear import LinearBranch
from kbgate.model.neural import NeuralBranch
from kbgate.model.slots import SlotTagger
from kbgate.text.normalization import NormalizationOptions

# A model that is not joint has one task and one language, stored under these names.
DEFAULT_TASK = "label"
ANY_LANGUAGE = "any"


@dataclass(frozen=True)
class Task:
    """One label set, with its linear branch, its calibration for each language and its slot tagger."""

    labels: tuple[str, ...]
    linear: LinearBranch | None
    calibrations: dict[str, Calibration]
    slots: SlotTagger | None = None  # None if no training row had a span label


@dataclass(frozen=True)
class KnowledgeMetadata:
    """The KB, providers and domains that a model was trained with."""

    kb_path: str | None
    kb_id: str | None
    kb_version: int | None
    providers: Sequence[str]
    normalization: NormalizationOptions
    domains: Sequence[str]  # the vocabulary of the type vectors
    relative_kb_path: str | None = None  # from the model directory, so it stays valid when both are copied together


@dataclass(frozen=True)
class Model:
    """All the state that prediction needs, except a linker."""

    id: str
    settings: dict[str, Any]
    languages: tuple[str, ...]
    tasks: dict[str, Task]  # in the order of the network's outputs
    knowledge: KnowledgeMetadata | None
    neural: NeuralBranch | None
    entity_rules: EntityRules | None = None

    @property
    def is_joint(self) -> bool:
        """Whether the model was trained on a grid of languages and tasks."""
        return self.languages != (ANY_LANGUAGE,)

    @property
    def domains(self) -> Sequence[str]:
        """The domains that the model has features for; empty for a text-only model."""
        return self.knowledge.domains if self.knowledge else ()

    @property
    def uses_fuzzy(self) -> bool:
        """Whether a label can depend on phonetic and typo mentions."""
        return any(task.linear and task.linear.judges_fuzzy for task in self.tasks.values())

    @property
    def out_of_scope(self) -> Sequence[str]:
        """The labels of rows on which the model should abstain."""
        return self.settings["out_of_scope"]


def get_task_columns(label_counts: Sequence[int], task_index: int) -> slice:
    """Return the columns of task ``task_index`` in a network's logits, given the ``label_counts`` of all tasks."""
    return slice(sum(label_counts[:task_index]), sum(label_counts[: task_index + 1]))
