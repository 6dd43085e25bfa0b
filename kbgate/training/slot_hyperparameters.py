"""The slot tagger's training constants, chosen by cross-validation and on dev splits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SlotTypeHyperparameters:
    """When a slot is tied to a KB type. A ratio is over the slot's distinct values, weighted by mention score."""

    min_match_ratio: float = 0.15
    min_match_mass: float = 1.0
    max_vocabulary_size: int = 100  # of domains, and of raw types, as features
    min_reference_ratio: float = 0.6  # relative to a slot that is named after the type
    min_relative_mass: float = 0.3  # relative to the slot's most frequent type
    label_prior_values: float = 3  # the weight of the slot's ratios over all labels, in values
    min_slotless_rows: int = 20  # a label with this many span-labeled rows and no span is never tagged


@dataclass(frozen=True)
class SlotAugmentationHyperparameters:
    """Entity substitution. Each probability applies to one slot value."""

    names_per_type: int = 1_500
    max_name_length: int = 40
    kb_name_probability: float = 0.6
    training_value_probability: float = 0.25
    misrecognition_probability: float = 0.15  # of a KB name
    hidden_match_probability: float = 0.15  # of a KB name
    filler_probability: float = 0.15  # of a row that ends in a KB name
    max_filler_tokens: int = 3
    label_frequency_exponent: float = -0.3  # oversamples the rows of rare labels
    context_frequency_exponent: float = -0.6  # and of rare wordings
    max_row_count: int = 20_000
    max_rows_per_real_row: int = 30


@dataclass(frozen=True)
class SlotCrfHyperparameters:
    """The CRF."""

    synthetic_row_count: int = 5_000
    synthetic_weight: float = 0.5
    label_noise: float = 0.1
    min_feature_count: int = 2
    max_weight_count: int = 16_000_000
    slots_per_feature: int = 32
    target_row_count: int = 50_000  # rows seen in all epochs
    epoch_bounds: tuple[int, int] = (3, 8)
    batch_size: int = 32
    min_batch_count: int = 20
    learning_rate: float = 0.15
    initial_accumulator: float = 1e-3
    accumulator_exponent: float = 0.4
    dropout: float = 0.3
    slot_sharing: float = 0.5
    min_weight: float = 0.004  # smaller weights are not saved


@dataclass(frozen=True)
class SlotNetworkHyperparameters:
    """The CNN. A batch of transformer states has 2,000 rows."""

    layers: int = 6
    width: int = 128
    max_vocabulary_size: int = 30_000
    embedding_std: float = 0.5
    synthetic_state_batches: int = 2
    max_state_batches: int = 15
    max_synthetic_mass: int = 3_000  # all synthetic rows together are sampled as often as this many real rows
    max_training_tokens: int = 128
    batch_size: int = 48
    steps_per_row: float = 1.0
    step_bounds: tuple[int, int] = (400, 4_000)
    learning_rate: float = 4e-3
    warmup_ratio: float = 0.05
    weight_decay: float = 0.05
    dropout: float = 0.15
    state_dropout: float = 0.25
    row_state_dropout: float = 0.15
    token_dropout: float = 0.05
    match_dropout: float = 0.125
    label_dropout: float = 0.3
    label_noise: float = 0.05
    intent_weight: float = 0.5


SLOT_TYPES = SlotTypeHyperparameters()
SLOT_AUGMENTATION = SlotAugmentationHyperparameters()
SLOT_CRF = SlotCrfHyperparameters()
SLOT_NETWORK = SlotNetworkHyperparameters()
