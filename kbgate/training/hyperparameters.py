"""Training constants that no setting changes. Each saved model records them, under their field names."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class SplitHyperparameters:
    """The validation split is one of several stratified folds."""

    fold_count: int = 7
    small_corpus_fold_count: int = 4
    small_corpus_rows: int = 1_000
    max_validation_rows: int = 3_000


@dataclass(frozen=True)
class LinearHyperparameters:
    """The n-gram SVM. A Chinese character is about as informative as two kana or three letters."""

    han_ngram_order: int = 2
    kana_ngram_order: int = 3
    default_ngram_order: int = 4
    label_name_weight: float = 2.0  # of a label's name as a training row
    noise_rows: int = 100
    noise_weight: float = 1.0
    max_exhaustive_labels: int = 300  # with more, each label is fitted against a subset of the other rows
    negative_rows: int = 150  # in that subset: the nearest ones, and as many random ones
    centroid_columns: int = 100
    svm_tolerance: float = 0.1
    svm_max_iterations: int = 200


@dataclass(frozen=True)
class GateHyperparameters:
    """The domain-label affinities and the mention gate. A ``*_prior`` is the mean and std of a normal prior."""

    max_length_weight: int = 4
    name_match_count: float = 2  # pseudocount for a label that has the name of the domain
    name_match_ratio: float = 0.3  # and a further pseudocount, relative to the domain's total count
    min_affinity_gain: float = 0.5
    min_affinity_gain_ratio: float = 0.3  # relative to the majority label's surprisal
    fold_count: int = 4
    max_rows: int = 8_000  # more rows do not improve so few weights
    max_part_logits: int = 1_200_000  # rows x labels of one kind of augmentation, in all folds
    max_dense_width: int = 500  # wider type vectors are fitted as a sparse matrix
    hidden_width: int = 12
    max_iterations: int = 60
    feature_std_offset: float = 0.05
    initial_std: float = 0.15
    layer_std: float = 0.4
    type_layer_std: float = 0.1
    layer_bias_std: float = 0.5
    label_bias_std: float = 0.7
    # Wider priors would let type values override the affinities and learn the corpus's label confusions (a novel is
    # often also a film), which misroutes unseen entities.
    domain_value_std: float = 0.3
    type_value_std: float = 0.2
    affinity_weight_prior: tuple[float, float] = (12, 1)
    mention_weight_prior: tuple[float, float] = (5, 1)
    text_weight_prior: tuple[float, float] = (6, 1)


@dataclass(frozen=True)
class AugmentationHyperparameters:
    """Synthetic rows. A ``*_ratio`` is relative to the real rows, and a ``*_weight`` to one real row."""

    names_per_type: int = 300
    splice_probability: float = 0.2
    small_type_splice_probability: float = 0.7  # for a type with fewer than names_per_type names
    min_slot_affinity: float = 0.3
    min_slot_coverage: float = 0.2
    max_slot_frequency: int = 3
    short_template_coverage: float = 0.5
    templates_per_group: int = 16  # times (group size) ** template_group_exponent
    template_group_exponent: float = 0.25
    neutral_template_ratio: float = 0.3
    neutral_templates_per_empty: int = 4
    min_route_probability: float = 0.5
    min_route_affinity: float = 0.9
    decisive_margin: float = 0.3  # between SVM scores, whose hinge margins are at -1 and 1
    entity_substitution_weight: float = 0.7
    phrase_substitution_weight: float = 0.3
    max_phrase_rows: int = 20_000
    max_phrase_text_length: int = 200
    max_phrase_tokens: int = 6
    hard_negative_passes: int = 2
    hard_negative_phrases: int = 400
    hard_negative_text_ratio: float = 0.08
    hard_negative_weight: float = 0.3
    gate_neutral_ratio: float = 0.7
    decisive_wording_margin: float = 0.45
    # A higher weight makes the gate ignore a new entity's type after a verb that the corpus uses with one label.
    mistyped_entity_weight: float = 0.1
    misrecognition_weight: float = 0.2
    request_title_weight: float = 0.1
    word_match_probability: float = 0.6
    substring_match_probability: float = 0.03
    max_coincidence_tokens: int = 4
    coincidence_type_count: int = 2
    coincidence_weight: float = 0.5
    long_message_ratio: float = 0.15
    max_long_message_rows: int = 40
    max_long_message_length: int = 1_000
    long_message_weight: float = 1.0
    min_distractor_rows: int = 600
    max_passes: int = 8
    noise_alphabet_rows: int = 20_000
    noise_length_bounds: tuple[int, int] = (6, 40)  # for the maximum length, which is the corpus's median
    network_noise_ratio: float = 0.03
    network_substitution_ratio: float = 0.3
    calibration_noise_rows: int = 200
    calibration_noise_ratio: float = 0.05  # the assumed out-of-scope ratio in production
    calibration_substitution_ratio: float = 0.5


@dataclass(frozen=True)
class CalibrationHyperparameters:
    """Priors of the logit combiners, and bounds of the cascade threshold."""

    svm_logit_scale: float = 6.0
    text_prior_means: tuple[float, float] = (0.8, 0.35)  # network, linear
    knowledge_prior_means: tuple[float, float, float] = (1.0, 0.22, 0.4)  # network, linear, knowledge
    weight_regularization: float = 2
    # Few rows determine the ratio of knowledge to network weight, and unseen entities depend on it.
    weight_ratio_regularization: float = 15
    # For substituted entities in the ensemble stage. A higher weight misroutes real rows with misleading mentions.
    substitution_weight: float = 0.45
    ood_prior_stds: tuple[float, float, float] = (20, 2, 5)  # out-of-distribution score, top logit, bias
    max_cascade_disagreement: float = 0.002  # the ratio of labels that skipping the network may change
    cascade_margin: float = 1e-4
    cascade_threshold_bounds: tuple[float, float] = (0.9, 0.995)
    # Each is a row count and the minimum threshold for a smaller validation split, which hides confident errors.
    small_split_threshold: tuple[int, float] = (200, 0.99)
    text_only_threshold: tuple[int, float] = (1_000, 0.98)


@dataclass(frozen=True)
class NetworkHyperparameters:
    """The training loop."""

    epochs: int = 3
    reduced_epochs: int = 2
    reduced_epochs_min_rows: int = 30_000
    frozen_epoch_factor: int = 2
    max_epochs: int = 30
    min_steps: int = 200  # a few-shot corpus needs many epochs to fine-tune a transformer
    warmup_ratio: float = 0.1
    length_jitter: float = 1.4
    min_refit_ratio: float = 0.05  # fewer additional rows do not justify fine-tuning twice
    small_corpus_rows: int = 5_000  # the limit for weight averaging, and for caching a frozen member's states
    sgd_min_epoch_steps: int = 120
    sgd_max_gradient_norm: float = 5.0
    sgd_rate_decay: float = 0.5


SPLIT = SplitHyperparameters()
LINEAR = LinearHyperparameters()
GATE = GateHyperparameters()
AUGMENTATION = AugmentationHyperparameters()
CALIBRATION = CalibrationHyperparameters()
NETWORK = NetworkHyperparameters()


def serialize_hyperparameters() -> dict[str, dict[str, Any]]:
    """Return every value, by group. The record is informational: loading a model does not read it."""
    names = "split", "linear", "gate", "augmentation", "calibration", "network"
    groups: tuple[Any, ...] = SPLIT, LINEAR, GATE, AUGMENTATION, CALIBRATION, NETWORK
    return dict(zip(names, map(asdict, groups), strict=True))
