"""The stored form of a task's slot tagger. Every key is a literal, so that a rename cannot change the format."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save
from scipy.sparse import csr_array

from kbgate.linking.mentions import TypeSet
from kbgate.model.backends import load_backend
from kbgate.model.slot_crf import Crf, FeatureTable
from kbgate.model.slot_features import MatchEncoder
from kbgate.model.slot_network import SlotNetwork
from kbgate.model.slots import SlotTagger
from kbgate.model.type_features import TypeSetEncoder
from kbgate.text.normalization import NormalizationOptions

SLOT_FILE_PATTERN = "slots-*"
# These take the task index.
STATE_NETWORK_DIRECTORY, CNN_DIRECTORY = "slots-{}-states", "slots-{}-cnn"
_CRF_FILE, _TOKENIZER_FILE = "slots-{}-crf.safetensors", "slots-{}-tokenizer.json"


def write_tagger(
    tagger: SlotTagger, directory: Path, task_index: int, network_configs: dict[str, Any] | None
) -> dict[str, Any]:
    """Write ``tagger`` to ``directory``, which already holds its networks, and return its manifest entry."""
    crf, encoder = tagger.crf, tagger.match_encoder.type_encoder
    arrays = {
        "hash_slots": crf.table.slots,
        "transitions": crf.transitions,
        "weights.values": crf.weights.data.astype(np.float16),
        "weights.tags": crf.weights.indices.astype(np.uint16),
        "weights.row_starts": crf.weights.indptr,
    }
    if tagger.network:
        arrays["network_vocabulary"] = tagger.network.vocabulary
        (directory / _TOKENIZER_FILE.format(task_index)).write_text(tagger.network.tokenizer.to_str(), "utf-8")
    (directory / _CRF_FILE.format(task_index)).write_bytes(save(arrays))
    slots = [
        [{"label": label_id, "types": types, "domains": domains} for label_id, (types, domains) in by_label.items()]
        for by_label in tagger.type_sets
    ]
    return {
        "slots": dict(zip(tagger.slot_names, slots, strict=True)),
        "slotless_labels": tagger.slotless_label_ids,
        "normalization": tagger.normalization.to_json(),
        "domains": encoder.domain_vectorizer.vocabulary,
        "types": encoder.type_vectorizer.vocabulary,
        "hash_bits": crf.table.bits,
        "networks": network_configs,
    }


def read_tagger(
    stored: dict[str, Any], directory: Path, task_index: int, device: str | None, threads: int | None
) -> SlotTagger:
    """Load the tagger that ``write_tagger`` described as ``stored``."""
    arrays = load_file(directory / _CRF_FILE.format(task_index))
    encoder = MatchEncoder(TypeSetEncoder(stored["domains"], stored["types"]))
    table = FeatureTable(stored["hash_bits"], arrays["hash_slots"], encoder.width)
    entries = arrays["weights.values"].astype(np.float32), arrays["weights.tags"], arrays["weights.row_starts"]
    weights = csr_array(entries, (table.column_count, len(arrays["transitions"]) + 3))
    type_sets = [
        {entry["label"]: TypeSet(tuple(entry["types"]), tuple(entry["domains"])) for entry in by_label}
        for by_label in stored["slots"].values()
    ]
    normalization = NormalizationOptions.from_json(stored["normalization"])
    crf = Crf(table, weights, arrays["transitions"])
    network = None
    if configs := stored["networks"]:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_buffer((directory / _TOKENIZER_FILE.format(task_index)).read_bytes())
        states, cnn = (
            load_backend(directory / name.format(task_index), configs[key], device=device, threads=threads)
            for name, key in ((STATE_NETWORK_DIRECTORY, "states"), (CNN_DIRECTORY, "cnn"))
        )
        network = SlotNetwork(tokenizer, arrays["network_vocabulary"], states, cnn, configs["cnn"]["width"])
    return SlotTagger(
        tuple(stored["slots"]), type_sets, stored["slotless_labels"], normalization, encoder, crf, network
    )
