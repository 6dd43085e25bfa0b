"""Redirects, the mapping from raw types to domains, and the import checks that depend on them."""

from collections.abc import Iterable, Mapping

from kbgate.errors import KbgateError
from kbgate.formatting import format_list
from kbgate.kb.facts import Redirect


class RedirectTable:
    """With no ``rules``, each type maps to itself. Otherwise a type without a rule maps to no domain."""

    def __init__(self, rules: Iterable[Redirect] = ()) -> None:
        domain_sets: dict[str, set[str]] = {}
        for rule in rules:
            domain_sets.setdefault(rule.type, set()).add(rule.domain)
        self.domains_by_type = {raw_type: tuple(sorted(domains)) for raw_type, domains in domain_sets.items()}

    def get_domains(self, raw_type: str) -> tuple[str, ...]:
        """Return the sorted domains that ``raw_type`` maps to."""
        return self.domains_by_type.get(raw_type, ()) if self.domains_by_type else (raw_type,)

    def filter_unredirected(self, type_counts: Mapping[str, int]) -> dict[str, int]:
        """Return the items of ``type_counts`` whose type maps to no domain, in descending order of count."""
        ranked = sorted(type_counts.items(), key=lambda item: (-item[1], item[0]))
        return {raw_type: count for raw_type, count in ranked if not self.get_domains(raw_type)}


def describe_unredirected(type_counts: Mapping[str, int]) -> str:
    """Return a message that lists the types in ``type_counts``, with an example redirect for the first."""
    types = format_list((f"{raw_type} ({count:,})" for raw_type, count in type_counts.items()), limit=8)
    example = next(iter(type_counts))
    return (
        f"These types have no redirect, so their names do not link: {types}. "
        f"Add a rule such as `{example},DOMAIN` to a file with the columns type,domain and run "
        f'`kbgate kb redirect FILE`, or put `"{example}" = ["DOMAIN"]` under [redirects] in the manifest.'
    )


def check_any_redirected(source: str, type_counts: Mapping[str, int], table: RedirectTable) -> None:
    """Raise if ``type_counts`` is not empty and none of its types maps to a domain."""
    unredirected = table.filter_unredirected(type_counts)
    if type_counts and len(unredirected) == len(type_counts):
        raise KbgateError(f"No name in source {source!r} maps to a domain. {describe_unredirected(unredirected)}")
