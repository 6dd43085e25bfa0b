"""The shrink check, which rejects an update in which too many names, aliases or IDs disappear."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import ColumnElement, Select, func, select

from kbgate.errors import KbgateError
from kbgate.formatting import format_list
from kbgate.kb.queries import IS_DERIVED, VersionView
from kbgate.kb.records import SourceRecord
from kbgate.kb.redirects import RedirectTable, describe_unredirected
from kbgate.kb.schema import build_join_filter, entities, facts, staged, staged_entities

DEFAULT_MAX_TURNOVER = 0.1
# A loss of up to _TOLERATED_COUNT items is accepted whatever its ratio, unless it is more than half of them.
_TOLERATED_COUNT = 50
# Smaller losses are always accepted.
_NEGLIGIBLE_TOTALS = {"names": 2, "aliases": 1, "IDs": 2, "linked names": 1}
_NEGLIGIBLE_PER_TYPE = 5
_MAX_LISTED_LOSSES = 5


class ShrinkError(KbgateError):
    """So many names, aliases or IDs would disappear that the input is probably truncated or malformed."""


def check_max_turnover(max_turnover: float | None) -> None:
    """Reject a ``max_turnover`` outside [0, 1], including NaN."""
    if max_turnover is not None and not 0 <= max_turnover <= 1:
        raise KbgateError(f"max_turnover must be a ratio from 0 to 1, got {max_turnover}.")


def check_shrinkage(
    view: VersionView, old: SourceRecord, new_counts: Mapping[str, int], turnover: float | None
) -> None:
    """Raise if the staged tables lack too many of the names, aliases or IDs that the source ``old`` has in ``view``."""
    table = view.get_redirect_table()
    old_counts = {raw_type: count for raw_type, count in old.counts.items() if table.get_domains(raw_type)}
    max_turnover = DEFAULT_MAX_TURNOVER if turnover is None else turnover
    row_counts = {noun: (totals, lost) for noun, totals, lost in _count_missing_rows(view, old, old_counts)}
    losses = [loss for noun, counts in row_counts.items() for loss in _describe_losses(noun, *counts, max_turnover)]
    # A source with a high turnover replaces its names and IDs, so a net decrease still indicates a broken input.
    decreases = _describe_losses("names", old_counts, Counter(old_counts) - Counter(new_counts), DEFAULT_MAX_TURNOVER)
    id_counts, missing_id_counts = row_counts["IDs"]
    if missing_id_counts.total():
        query = select(staged_entities.c.type, func.count()).where(staged_entities.c.id != "")
        new_id_counts = Counter(dict(view.connection.execute(query.group_by(staged_entities.c.type)).all()))
        decreases += _describe_losses("IDs", id_counts, id_counts - new_id_counts, DEFAULT_MAX_TURNOVER)
    if not new_counts:  # an empty input, however small the source is
        decreases = [_describe_loss("names", raw_type, count, count) for raw_type, count in old_counts.items()]
    if not (losses or decreases):
        return
    hint = "If that is intended, pass --allow-shrink, or set allow_shrink = true for the source in its manifest."
    if not decreases:
        hint += " If it is replaced regularly, like a chart, pass --max-turnover 1 once, or set max_turnover = 1."
    new_types = table.filter_unredirected({name: new_counts[name] for name in new_counts.keys() - old.counts.keys()})
    raise ShrinkError(
        f"Source {old.name!r} was not updated, because it would lose "
        f"{format_list(losses or decreases, _MAX_LISTED_LOSSES)}. {hint}"
        + (f" {describe_unredirected(new_types)}" if new_types else "")
    )


def check_redirect_shrinkage(owner: str, old: RedirectTable, view: VersionView) -> None:
    """Raise if too many names in ``view`` that link under the rules ``old`` map to no domain under its own rules."""
    if not old.domains_by_type:
        return  # the first rules of a knowledge base select its types
    totals = {raw_type: count for raw_type, count in view.get_type_counts().items() if old.get_domains(raw_type)}
    lost_counts = view.get_redirect_table().filter_unredirected(totals)
    if losses := _describe_losses("linked names", totals, lost_counts, DEFAULT_MAX_TURNOVER):
        raise ShrinkError(
            f"The redirects of {owner} were not updated, because they would drop "
            f"{format_list(losses, _MAX_LISTED_LOSSES)}. Check that the rules are complete, or pass --allow-shrink."
        )


def _count_missing_rows(
    view: VersionView, source: SourceRecord, types: Mapping[str, int]
) -> Iterator[tuple[str, Counter[str], Counter[str]]]:
    """Yield "names", "aliases" and "IDs", each with its stored and its missing count for each of ``types``."""

    def count_rows(is_staged: Select[Any], raw_type: Any, *scope: ColumnElement[bool]) -> tuple[Counter[str], ...]:
        query = select(raw_type, func.count(), func.count().filter(~is_staged.exists())).where(*scope)
        rows = [row for row in view.connection.execute(query.group_by(raw_type)) if row[0] in types]
        return tuple(Counter({row[0]: row[column] for row in rows}) for column in (1, 2))

    # By key, so a name that is respelled, gains an ID or becomes an alias has not disappeared.
    name_is_staged = select(1).where(build_join_filter(staged, facts, ("key", "type"))).correlate(facts)
    scope = facts.c.source == source.name, facts.c.until.is_(None), ~IS_DERIVED
    for noun, condition in (("names", facts.c.alias == ""), ("aliases", facts.c.alias != "")):
        totals, missing_counts = count_rows(name_is_staged, facts.c.type, *scope, condition)
        yield noun, totals, missing_counts
    id_is_staged = select(1).where(build_join_filter(staged_entities, entities, ("type", "id"))).correlate(entities)
    scope = entities.c.source == source.name, entities.c.until.is_(None), entities.c.id != ""
    totals, missing_counts = count_rows(id_is_staged, entities.c.type, *scope)
    yield "IDs", totals, missing_counts


def _describe_loss(noun: str, raw_type: str, lost_count: int, total: int) -> str:
    return f"{lost_count:,} of {total:,} {noun} of type {raw_type}"


def _describe_losses(noun: str, totals: Mapping[str, int], lost: Mapping[str, int], max_ratio: float) -> list[str]:
    """Describe the types whose ``lost`` count is past the limit, or all losses if their sum is."""

    def is_past_limit(lost_count: int, total: int, negligible_count: int) -> bool:
        return lost_count > max(total * max_ratio, min(_TOLERATED_COUNT, total / 2), negligible_count)

    is_total_past_limit = is_past_limit(sum(lost.values()), sum(totals.values()), _NEGLIGIBLE_TOTALS[noun])
    return [
        _describe_loss(noun, raw_type, count, totals[raw_type])
        for raw_type, count in Counter(lost).most_common()
        if count and (is_total_past_limit or is_past_limit(count, totals[raw_type], _NEGLIGIBLE_PER_TYPE))
    ]
