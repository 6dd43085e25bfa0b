"""The response of Rasa's ``POST /model/parse``, for a result or for a button's payload."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson

from kbgate.files.formats.rasa import DEFAULT_SYNONYM_TYPE
from kbgate.model.components import Model
from kbgate.model.entity_rules import EntityRules, split_slot
from kbgate.model.results import SCORE_DECIMALS, Entity, LabelScore, Result

API_VERSION = "3.6.21"  # the Rasa release that these responses were checked against
FALLBACK_INTENT = "nlu_fallback"
_RANKING_LENGTH = 10
_EXTRACTOR = "kbgate"
_NO_RULES = EntityRules({}, [])
# The syntax of YAMLStoryReader.unpack_regex_message, which ignores any text after the entities.
_PAYLOAD = re.compile(r"/(?P<intent>[^{@]+)(?:@(?P<confidence>[0-9.]+))?(?P<entities>\{.+\})?")
_INTENT_NAME = re.compile(r"[\w.+-]+")


def get_ranking_length(labels: tuple[str, ...]) -> int:
    """Return how many of ``labels`` a result must rank: all, if the scores of sub-intents have to be summed."""
    return len(labels) if _has_retrieval_intents(labels) else _RANKING_LENGTH


def serialize_result(result: Result, model: Model) -> dict[str, Any]:
    """Return the response for ``result``, which has one task, its entities and ``get_ranking_length`` labels."""
    [prediction], [(labels, threshold)] = result.predictions.values(), result.rankings.values()
    rules = model.entity_rules or _NO_RULES
    has_roles = any(task.slots for task in model.tasks.values())  # otherwise a slot is a type, and may contain a colon
    # The importer gives this type to a synonym of no known entity, and the bot's domain has no such entity.
    entities = [entity for entity in prediction.entities or () if entity.slot != DEFAULT_SYNONYM_TYPE]
    serialized = [_serialize_entity(entity, rules, has_roles) for entity in entities]
    return _build_response(result.text, labels, threshold, serialized)


def parse_payload(text: str, model: Model) -> dict[str, Any] | None:
    """Return the response for ``/intent@confidence{"entity": value}``, or None if ``text`` is not such a payload."""
    if not (match := _PAYLOAD.match(text := text.strip())):
        return None
    # Any well-formed name is accepted: Rasa's default intents, and those that only buttons send, have no examples.
    intent = match["intent"].strip()
    if not (_INTENT_NAME.fullmatch(intent) or any(intent in task.labels for task in model.tasks.values())):
        return None
    try:
        confidence = min(float(match["confidence"] or 1), 1.0)
    except ValueError:
        confidence = 0.0  # as in Rasa, for a value such as 1.2.3
    span = {"start": match.start("entities"), "end": match.end("entities"), "extractor": _EXTRACTOR}
    entities = []
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):  # as in Rasa, invalid JSON gives no entities
        entities = [
            {"entity": name, "value": orjson.Fragment(orjson.dumps(value))} | span
            for name, values in orjson.loads(match["entities"] or "{}").items()
            for value in (values if isinstance(values, list) else [values])
        ]
    return _build_response(text, [LabelScore(intent, confidence)], 0, entities)


def _build_response(
    text: str, labels: Iterable[LabelScore], threshold: float, entities: list[dict[str, Any]]
) -> dict[str, Any]:
    scores: defaultdict[str, float] = defaultdict(float)
    sub_intents: defaultdict[str, list[LabelScore]] = defaultdict(list)
    for item in labels:
        retrieval_intent = _get_retrieval_intent(item.label)
        scores[retrieval_intent or item.label] += item.score
        if retrieval_intent:
            sub_intents[retrieval_intent].append(item)
    ranking = sorted(scores.items(), key=lambda pair: -pair[1])[:_RANKING_LENGTH]
    if ranking[0][1] < threshold:
        # Rasa's FallbackClassifier ranks its intent first, with the threshold as its confidence.
        ranking.insert(0, (FALLBACK_INTENT, threshold))
    intents = [{"name": name, "confidence": round(min(score, 1.0), SCORE_DECIMALS)} for name, score in ranking]
    response = {"text": text, "intent": intents[0], "entities": entities, "intent_ranking": intents}
    if sub_intents:
        selectors = {name: _serialize_selector(items) for name, items in sorted(sub_intents.items())}
        response["response_selector"] = {"all_retrieval_intents": list(selectors)} | selectors
    return response


def _serialize_selector(sub_intents: Sequence[LabelScore]) -> dict[str, Any]:
    """Return a ResponseSelector's output for ``sub_intents``, best first. Its confidences sum to 1."""
    total = sum(item.score for item in sub_intents) or 1
    ranking = [
        {"intent_response_key": label, "confidence": round(score / total, SCORE_DECIMALS)}
        for label, score in sub_intents[:_RANKING_LENGTH]
    ]
    return {"response": ranking[0] | {"utter_action": f"utter_{sub_intents[0].label}"}, "ranking": ranking}


def _serialize_entity(entity: Entity, rules: EntityRules, has_roles: bool) -> dict[str, Any]:
    name, role = split_slot(entity.slot) if has_roles else (entity.slot, "")
    fields = {
        "entity": name,
        "start": entity.start,
        "end": entity.end,
        "value": rules.resolve_value(entity),
        "confidence_entity": round(entity.score, SCORE_DECIMALS),
        "extractor": _EXTRACTOR,
    }
    return fields | {key: value for key, value in (("role", role), ("id", entity.id)) if value}


def _get_retrieval_intent(label: str) -> str | None:
    """Return ``faq`` for the ``label`` ``faq/price``, and None for a label of any other form."""
    parts = label.split("/")
    return parts[0] if len(parts) == 2 and all(parts) else None


@lru_cache(maxsize=16)
def _has_retrieval_intents(labels: tuple[str, ...]) -> bool:
    return any(map(_get_retrieval_intent, labels))
