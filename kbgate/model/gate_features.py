"""The inputs of the mention gate: each mention's score, position, types and context."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.mentions import MentionBatch, filter_mentions
from kbgate.model.calibration import FloatArray, get_row_maxima
from kbgate.model.fuzzy_mentions import compute_rival_scores, get_fuzzy_mask
from kbgate.model.mention_gate import MAX_GATE_SUM, GateInputs
from kbgate.model.ngrams import BIGRAM, UNIGRAM, NgramFeatures, NgramModel
from kbgate.model.type_features import TypeSetEncoder
from kbgate.text.normalization import IndexArray

# Two related names are rarely a coincidence. This is not learned, since the KB in training may have no relations.
_RELATED_GATE_OFFSETS = (1.0, -1.0)
_RELATED_WORDING_GAPS = (0.2, 0.45)  # by how much the wording prefers another label, for each of those offsets
_UNLISTED_LABEL_PENALTY = 0.3  # wording must be clearer to select a label that none of a name's types has
_MAX_LABEL_PENALTY = 2  # subtracted from the logit of a label that has no affinity with the mention's domains
_VERSION_1_FEATURE_COUNT = 17


class GateFeatures(NamedTuple):
    """The gate's features, with one value per mention. Saved weights depend on this order."""

    mention_score: FloatArray
    log_length: NDArray[Any]
    length_ratio: NDArray[Any]  # relative to the text
    is_at_start: NDArray[np.bool_]
    is_at_end: NDArray[np.bool_]
    log_domain_count: FloatArray
    max_affinity: FloatArray
    is_only_mention: NDArray[np.bool_]
    mean_unigram_idf: NDArray[Any]  # a phrase that is frequent in the training texts is rarely an entity
    mean_bigram_idf: NDArray[Any]
    start_bigram_idf: FloatArray  # a boundary that splits a frequent bigram is rarely an entity's
    end_bigram_idf: FloatArray
    max_mention_logit: FloatArray  # of the mention's n-grams alone
    max_text_logit: FloatArray
    text_agreement: FloatArray  # 0 if the text's top label has affinity 1, and negative otherwise
    max_context_logit: FloatArray  # the context is the text without the mention
    context_agreement: FloatArray
    # Version 2 adds:
    log_text_length: NDArray[Any]
    log_mention_count: NDArray[Any]
    log_context_length: NDArray[Any]
    # The wording is the context's own evidence: its logits without the label prior, and not diluted by the mention.
    max_wording_logit: FloatArray
    wording_agreement: FloatArray
    mention_agreement: FloatArray
    is_fuzzy: NDArray[np.bool_]
    fuzzy_score: FloatArray  # the match quality; 0 for an exact mention
    rival_score: FloatArray  # of the fuzzy mention that overlaps an exact one, or the reverse


@dataclass(frozen=True)
class MentionFeaturizer:
    """Computes the gate's inputs from each mention's score, position, types and context."""

    encoder: TypeSetEncoder
    affinities: FloatArray  # [domain, label] in [0, 1]: how strongly a domain's names indicate a label
    version: int = 2  # the gate of a format-1 model has fewer features, and no bound on its sum

    def extract_features(self, batch: MentionBatch, model: NgramModel, ngrams: NgramFeatures) -> GateInputs:
        """Return the inputs for the mentions of ``batch`` that have a domain in the encoder's vocabulary."""
        type_set_vectors, indices = self.encoder.encode_type_sets(batch)
        domain_vectors = type_set_vectors[:, : self.encoder.n_domains]
        domain_counts = domain_vectors.sum(1)
        if not domain_counts.all():
            has_known_domain = domain_counts[indices] > 0
            batch, indices = filter_mentions(batch, has_known_domain), indices[has_known_domain]
        rows, (starts, ends) = batch.rows, ngrams.locate_mentions(batch)
        affinities = np.minimum(domain_vectors @ self.affinities, 1)
        label_penalties = (_MAX_LABEL_PENALTY * affinities - _MAX_LABEL_PENALTY).take(indices, 0)

        text_logits, mention_ngrams = model.compute_logits(ngrams), ngrams.select_spans(starts, ends)
        mention_logits = model.sum_weights(mention_ngrams)
        max_mention_logit = get_row_maxima(mention_logits) / mention_ngrams.norms
        max_penalized_mention_logit = get_row_maxima(mention_logits / mention_ngrams.norms[:, None] + label_penalties)
        mention_logits /= ngrams.norms[rows, None]
        context_logits = text_logits.take(rows, 0)
        max_penalized_text_logit = get_row_maxima(context_logits + label_penalties)
        context_logits -= mention_logits
        max_text_logit, max_context_logit = get_row_maxima(text_logits)[rows], get_row_maxima(context_logits)
        lengths, text_starts = ends - starts, ngrams.bounds[rows] + 1
        text_ends = np.maximum(ngrams.bounds[rows + 1], text_starts + 1)  # a text of only punctuation has no n-grams
        idf_sums = np.add.reduceat(mention_ngrams.idf_weights[:, : BIGRAM + 1], mention_ngrams.bounds[:-1])
        text_agreement, mention_counts = max_penalized_text_logit - max_text_logit, np.bincount(rows)[rows]
        context_agreement = get_row_maxima(context_logits + label_penalties) - max_context_logit
        text_norms = ngrams.norms[rows]
        wording_logits = _rescale_wording(
            context_logits - model.bias, text_norms, text_norms**2 - mention_ngrams.norms**2
        )
        max_wording_logit = get_row_maxima(wording_logits)
        features = GateFeatures(
            mention_score=batch.scores,
            log_length=np.log(lengths),
            length_ratio=lengths / (text_ends - text_starts),
            is_at_start=starts == text_starts,
            is_at_end=ends == text_ends,
            log_domain_count=np.log(domain_counts[indices]),
            max_affinity=get_row_maxima(affinities)[indices],
            is_only_mention=mention_counts == 1,
            mean_unigram_idf=idf_sums[:, UNIGRAM] / lengths,
            mean_bigram_idf=idf_sums[:, BIGRAM] / lengths,
            start_bigram_idf=ngrams.idf_weights[starts - 1, BIGRAM],
            end_bigram_idf=ngrams.idf_weights[ends - 1, BIGRAM],
            max_mention_logit=max_mention_logit,
            max_text_logit=max_text_logit,
            text_agreement=text_agreement,
            max_context_logit=max_context_logit,
            context_agreement=context_agreement,
            log_text_length=np.log(text_ends - text_starts),
            log_mention_count=np.log(mention_counts),
            log_context_length=np.log1p(np.maximum(text_ends - text_starts - lengths, 0)),
            max_wording_logit=max_wording_logit,
            wording_agreement=get_row_maxima(wording_logits + label_penalties) - max_wording_logit,
            mention_agreement=max_penalized_mention_logit - max_mention_logit,
            is_fuzzy=(is_fuzzy := get_fuzzy_mask(batch)),
            fuzzy_score=is_fuzzy * batch.scores,
            rival_score=compute_rival_scores(batch),
        )
        feature_matrix = np.array(features[: _VERSION_1_FEATURE_COUNT if self.version == 1 else None], np.float32).T
        type_set_vectors /= np.sqrt(np.maximum(domain_counts, 1))[:, None]
        offsets = np.zeros(len(rows), np.float32)
        if len(related := batch.related_type_set_ids.nonzero()[0]):
            spans = rows[related], starts[related], ends[related]
            gaps = _compute_wording_gaps(model, ngrams, text_logits, spans, label_penalties[related])
            offsets[related] = np.interp(gaps, _RELATED_WORDING_GAPS, _RELATED_GATE_OFFSETS)
        bound = np.inf if self.version == 1 else MAX_GATE_SUM
        return GateInputs(
            text_logits, rows, mention_logits, feature_matrix, indices, type_set_vectors, affinities, offsets, bound
        )


def _compute_wording_gaps(
    model: NgramModel,
    ngrams: NgramFeatures,
    text_logits: FloatArray,
    spans: tuple[IndexArray, ...],
    penalties: FloatArray,
) -> FloatArray:
    """Return by how much the wording outside a text's related mentions prefers a label that ``penalties`` reduces.

    ``spans`` has the rows, starts and ends of those mentions. In 我想看刘德华的无间道, the wording is 我想看.
    """
    rows, first_mentions, indices = np.unique(spans[0], return_index=True, return_inverse=True)
    inner = ngrams.select_spans(spans[1][first_mentions], np.maximum.reduceat(spans[2], first_mentions))
    norms = ngrams.norms[rows]
    logits = text_logits[rows] - model.bias - model.sum_weights(inner) / norms[:, None]
    logits = _rescale_wording(logits, norms, norms**2 - inner.norms**2)[indices]
    has_no_affinity = penalties < -0.9 * _MAX_LABEL_PENALTY
    return get_row_maxima(logits - _UNLISTED_LABEL_PENALTY * has_no_affinity) - get_row_maxima(logits + penalties)


def _rescale_wording(logits: FloatArray, text_norms: FloatArray, squared_norms: FloatArray) -> FloatArray:
    """Normalize ``logits`` by the wording's ``squared_norms``, plus 1 for the mention, instead of ``text_norms``."""
    return logits * (text_norms / np.sqrt(np.maximum(squared_norms, 0) + 1))[:, None]
