"""What training takes from a Rasa project besides its examples, and a notice of what it does not."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from kbgate.atomic_io import PathLike
from kbgate.files.corpus import Example
from kbgate.files.formats.rasa import read_rasa_resources
from kbgate.formatting import format_list
from kbgate.model.entity_rules import EntityRules

logger = logging.getLogger(__name__)

_PRETRAINED_EXTRACTORS = ("DucklingEntityExtractor", "DucklingHTTPExtractor", "SpacyEntityExtractor")


def read_entity_rules(
    paths: Sequence[PathLike], examples: Iterable[Example], encoding: str | None = None
) -> EntityRules | None:
    """Return the synonyms and regexes of the Rasa data among ``paths``, or None if there are none."""
    resources = read_rasa_resources(paths, encoding)
    # As in Rasa's RegexEntityExtractor, a regex extracts only an entity that some example annotates.
    slots = {span.slot for example in examples for span in example.entities or ()}
    regexes = [(name, pattern) for name, pattern in resources.regexes if name in slots]
    omitted = [f"{kind} ({count:,})" for kind, count in sorted(resources.ignored.items())]
    if unused_names := sorted({name for name, _ in resources.regexes} - slots):
        omitted.append(f"regexes that name no annotated entity ({format_list(unused_names)})")
    if components := sorted({name for path in paths for name in _read_unsupported_components(Path(path))}):
        omitted.append(f"the output of pipeline components ({format_list(components)})")
    if omitted:
        logger.warning("Not carried over from Rasa: %s.", "; ".join(omitted))
    if not (resources.synonyms or regexes):
        return None
    logger.info("Rasa synonyms stored in the model: %d. Regexes: %d.", len(resources.synonyms), len(regexes))
    return EntityRules(resources.synonyms, regexes)


def _read_unsupported_components(path: Path) -> list[str]:
    """Return the pretrained extractors and custom components in the config.yml of the project that holds ``path``."""
    path = path.absolute()
    project = next((parent.parent for parent in (path, *path.parents[:2]) if parent.name == "data"), path)
    # The file is read only for the notice, so one that is missing or is not Rasa's does not stop training.
    with suppress(OSError, yaml.YAMLError, RecursionError, LookupError, TypeError):
        pipeline = yaml.load((project / "config.yml").read_bytes(), yaml.BaseLoader)["pipeline"]
        names = [component["name"] for component in pipeline]
        return [name for name in names if isinstance(name, str) and (name in _PRETRAINED_EXTRACTORS or "." in name)]
    return []
