"""The saved model format: a directory of JSON, safetensors and ONNX files, with no pickle and no training rows.

Every stored key is a literal here, so that renaming a Python attribute cannot change the format.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from kbgate.atomic_io import PathLike, check_output_directory, recover_interrupted_writes
from kbgate.errors import KbgateError
from kbgate.model.backends import DEVICE_PATTERN, GRAPH_FILE, WEIGHTS_FILE, load_backend
from kbgate.model.calibration import Calibration, LogitCombiner
from kbgate.model.components import KnowledgeMetadata, Model, Task
from kbgate.model.entity_rules import EntityRules
from kbgate.model.gate_features import MentionFeaturizer
from kbgate.model.linear import LinearBranch, MentionGate
from kbgate.model.manifest import MANIFEST_FILE, read_manifest, write_manifest
from kbgate.model.mention_gate import GateWeights
from kbgate.model.neural import NeuralBranch, TextTokenizer
from kbgate.model.ngrams import NgramConfig, NgramModel, NgramTable
from kbgate.model.slot_serialization import SLOT_FILE_PATTERN, read_tagger, write_tagger
from kbgate.model.type_features import TypeSetEncoder
from kbgate.text.normalization import FORMAT_1_NORMALIZATION, NormalizationOptions

LINEAR_FILE = "linear-{}.safetensors"  # by task index
TOKENIZER_FILE = "tokenizer.json"
_GATE_ARRAY_NAMES = (  # in the order of the fields of GateWeights
    *("gate.feature_to_hidden", "gate.sense_to_hidden", "gate.hidden_bias", "gate.hidden_to_gate", "gate.gate_bias"),
    *("gate.sense_values", "gate.affinity_value", "gate.erase", "gate.scale", "gate.bias"),
)


def list_model_files(directory: PathLike) -> list[Path]:
    """Return the files in ``directory`` that have the name of a model file."""
    patterns = MANIFEST_FILE, TOKENIZER_FILE, WEIGHTS_FILE, GRAPH_FILE, LINEAR_FILE.format("*"), SLOT_FILE_PATTERN
    return [path for pattern in patterns for path in Path(directory).glob(pattern)]


def check_model_output(directory: Path, *, overwrite: bool, inputs: Iterable[PathLike]) -> None:
    """Reject ``directory`` unless it is new, is empty, or holds only a model and ``overwrite`` is set."""
    names = [path.name for path in list_model_files(directory)] if (directory / MANIFEST_FILE).is_file() else []
    check_output_directory(directory, replaceable_names=names, overwrite=overwrite, inputs=inputs)


def write_model(
    model: Model,
    directory: Path,
    *,
    network_config: dict[str, Any] | None,
    slot_configs: dict[str, dict[str, Any]],
    final_directory: Path,
) -> None:
    """Write ``model`` to ``directory``, which holds the network's files and will be moved to ``final_directory``."""
    if tokenizer := model.neural and model.neural.tokenizer:
        (directory / TOKENIZER_FILE).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    manifest: dict[str, Any] = {
        "id": model.id,
        "settings": model.settings,
        "languages": model.languages,
        "knowledge": model.knowledge and _serialize_knowledge(model.knowledge, final_directory),
        "tasks": {
            name: _write_task(task, directory, i, slot_configs.get(name))
            for i, (name, task) in enumerate(model.tasks.items())
        },
        "neural": tokenizer
        and {"word_languages": tokenizer.word_languages, "joins_cjk": tokenizer.joins_cjk, "network": network_config},
        "entity_rules": model.entity_rules and model.entity_rules.to_json(),
    }
    write_manifest(directory, manifest)


def load_model(directory: Path, *, device: str | None = None, threads: int | None = None) -> Model:
    """Load the model in ``directory`` offline, after verifying its checksums."""
    if device is not None and not re.fullmatch(DEVICE_PATTERN, device):  # a linear model has no backend to check it
        raise KbgateError(f"There is no device {device!r}. Pass --device cpu, cuda, cuda:N or mps.")
    if not directory.exists():  # a training may have been killed while it replaced the model
        recover_interrupted_writes(directory.resolve().parent)
    if not (directory / MANIFEST_FILE).is_file():
        cause = f"has no {MANIFEST_FILE}" if directory.exists() else "does not exist"
        raise KbgateError(f"The model {directory} {cause}. Pass the output directory of `kbgate train`.")
    try:
        return _read_model(directory, device, threads)
    except KbgateError, PermissionError:
        raise
    except Exception as error:  # safetensors, tokenizers and ONNX Runtime errors have no narrower common base
        cause = str(error).partition("\n")[0]
        raise KbgateError(f"The model {directory} is corrupt ({cause}). Copy it again, or retrain it.") from error


def _read_model(directory: Path, device: str | None, threads: int | None) -> Model:
    manifest = read_manifest(directory)
    knowledge = manifest["knowledge"] and _parse_knowledge(manifest["knowledge"])
    if manifest["format_version"] == 1:  # its n-grams have the normalization of its KB
        normalization = knowledge.normalization if knowledge else FORMAT_1_NORMALIZATION
        for linear in filter(None, (task["linear"] for task in manifest["tasks"].values())):
            linear["shape"]["folding"] = normalization.to_json()
    return Model(
        id=manifest["id"],
        settings=manifest["settings"],
        languages=tuple(manifest["languages"]),
        tasks={
            name: _read_task(stored, directory, i, device, threads)
            for i, (name, stored) in enumerate(manifest["tasks"].items())
        },
        knowledge=knowledge,
        neural=manifest["neural"] and _read_network(manifest["neural"], directory, device, threads),
        entity_rules=EntityRules.from_json(rules) if (rules := manifest.get("entity_rules")) else None,
    )


def _serialize_knowledge(knowledge: KnowledgeMetadata, directory: Path) -> dict[str, Any]:
    relative_path = knowledge.relative_kb_path
    if knowledge.kb_path:
        kb_path = Path(knowledge.kb_path).parent.resolve() / Path(knowledge.kb_path).name
        with suppress(ValueError):  # there is no relative path between Windows drives
            relative_path = Path(os.path.relpath(kb_path, directory.resolve())).as_posix()
    return {
        "kb_path": knowledge.kb_path,
        "kb_id": knowledge.kb_id,
        "kb_version": knowledge.kb_version,
        "providers": knowledge.providers,
        "folding": knowledge.normalization.to_json(),
        "domains": knowledge.domains,
        "kb_from_model": relative_path,
    }


def _parse_knowledge(stored: dict[str, Any]) -> KnowledgeMetadata:
    kb_fields = stored["kb_path"], stored["kb_id"], stored["kb_version"]
    options = NormalizationOptions.from_json(stored["folding"])
    return KnowledgeMetadata(*kb_fields, stored["providers"], options, stored["domains"], stored.get("kb_from_model"))


def _write_task(task: Task, directory: Path, task_index: int, slot_configs: dict[str, Any] | None) -> dict[str, Any]:
    linear = task.linear and _write_linear_branch(task.linear, directory / LINEAR_FILE.format(task_index))
    calibrations = {language: _serialize_calibration(value) for language, value in task.calibrations.items()}
    stored = {"labels": task.labels, "linear": linear, "calibrations": calibrations}
    return stored | {"tagger": write_tagger(task.slots, directory, task_index, slot_configs)} if task.slots else stored


def _read_task(
    stored: dict[str, Any], directory: Path, task_index: int, device: str | None, threads: int | None
) -> Task:
    linear = stored["linear"] and _read_linear_branch(stored["linear"], directory / LINEAR_FILE.format(task_index))
    calibrations = {language: _parse_calibration(value) for language, value in stored["calibrations"].items()}
    tagger = read_tagger(stored["tagger"], directory, task_index, device, threads) if "tagger" in stored else None
    return Task(tuple(stored["labels"]), linear, calibrations, tagger)


def _serialize_calibration(calibration: Calibration) -> dict[str, Any]:
    stages = calibration.linear_stage, calibration.ensemble_stage
    linear, ensemble = (stage and {"weights": stage.weights, "rejection": stage.ood_coefficients} for stage in stages)
    thresholds = {"sure": calibration.cascade_threshold, "threshold": calibration.abstain_threshold}
    return {"cheap": linear, "full": ensemble, **thresholds}


def _parse_calibration(stored: dict[str, Any]) -> Calibration:
    stages = stored["cheap"], stored["full"]
    linear, ensemble = (stage and LogitCombiner(stage["weights"], stage["rejection"]) for stage in stages)
    return Calibration(linear, ensemble, stored["sure"], stored["threshold"])


def _write_linear_branch(linear: LinearBranch, path: Path) -> dict[str, Any]:
    model, table = linear.ngram_model, linear.ngram_model.table
    gate_config: dict[str, Any] | None = None
    arrays = {"slots": table.slots, "rarities": table.idf_weights, "weights": model.weights, "bias": model.bias}
    if linear.gate:
        encoder = linear.gate.featurizer.encoder
        gate_config = {"domains": encoder.domain_vectorizer.vocabulary, "types": encoder.type_vectorizer.vocabulary}
        gate_config |= {"version": linear.gate.featurizer.version, "fuzzy": linear.gate.judges_fuzzy}
        arrays["affinities"] = linear.gate.featurizer.affinities
        arrays.update(zip(_GATE_ARRAY_NAMES, linear.gate.weights, strict=True))
    path.write_bytes(save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))
    config = table.config
    assert config.normalization
    shape = {"longest": config.max_order, "use_words": config.use_words, "folding": config.normalization.to_json()}
    return {"shape": shape, "bits": table.bits, "gate": gate_config}


def _read_linear_branch(stored: dict[str, Any], path: Path) -> LinearBranch:
    arrays, gate, shape = load_file(path), None, stored["shape"]
    config = NgramConfig(shape["longest"], shape["use_words"], NormalizationOptions.from_json(shape["folding"]))
    table = NgramTable(config, stored["bits"], arrays["slots"], arrays["rarities"])
    if stored["gate"] is not None:
        encoder = TypeSetEncoder(stored["gate"]["domains"], stored["gate"]["types"])
        weights = GateWeights(*(arrays[name] for name in _GATE_ARRAY_NAMES))
        gate = MentionGate(
            MentionFeaturizer(encoder, arrays["affinities"], stored["gate"].get("version", 1)),
            weights,
            stored["gate"].get("fuzzy", False),
        )
    return LinearBranch(NgramModel(table, arrays["weights"], arrays["bias"]), gate)


def _read_network(stored: dict[str, Any], directory: Path, device: str | None, threads: int | None) -> NeuralBranch:
    from tokenizers import Tokenizer

    backend_tokenizer = Tokenizer.from_buffer((directory / TOKENIZER_FILE).read_bytes())
    tokenizer = TextTokenizer(backend_tokenizer, tuple(stored["word_languages"]), stored.get("joins_cjk", False))
    backend = load_backend(directory, stored["network"], device=device, threads=threads)
    return NeuralBranch(tokenizer, backend, allow_padding=not stored["network"].get("quantized"))
