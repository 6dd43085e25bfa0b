"""The mention providers that a pipeline uses in addition to its KB."""

from kbgate.linking.mentions import MentionProvider


def mention_providers(cnprobase: str | None) -> list[MentionProvider]:
    """Return the providers for ``cnprobase``: a base URL, or ``offline:URL`` to use only that URL's cache."""
    if cnprobase is None:
        return []
    from kbgate.kb_sources.cnprobase import CnProbase

    return [CnProbase.from_url(cnprobase)]
