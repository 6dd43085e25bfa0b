"""Baseline classifiers, trained on SMP 2017's train and dev splits as their documentation recommends."""

import math
import random
import sys
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from benchmarks.harness import WORK_DIR, run_timed
from benchmarks.models import SMP_TRAINING
from kbgate.atomic_io import write_atomically
from kbgate.files.corpus import read_corpus

BERT = "google-bert/bert-base-chinese"
BERT_DIR = WORK_DIR / "baseline-bert"
BATCH_SIZE, N_EPOCHS = 32, 3


def ensure_fine_tuned_bert() -> Path:
    """Return the directory of fine-tuned BERT, training it in a subprocess if it is missing."""
    if not BERT_DIR.exists():
        run_timed(sys.executable, "-m", "benchmarks.baselines")
    return BERT_DIR


def fine_tune_bert() -> None:
    """Fine-tune in float32 on shuffled batches, with a learning rate that decays linearly from 5e-5."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

    examples = read_corpus(SMP_TRAINING)
    labels = sorted({str(example.label) for example in examples})
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BERT, do_lower_case=True)
    model = AutoModelForSequenceClassification.from_pretrained(BERT, id2label=dict(enumerate(labels))).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, N_EPOCHS * math.ceil(len(examples) / BATCH_SIZE))
    for epoch in range(N_EPOCHS):
        random.Random(epoch).shuffle(examples)
        for batch in batched(examples, BATCH_SIZE, strict=False):
            inputs = tokenizer([row.text for row in batch], padding=True, truncation=True, return_tensors="pt")
            model(**inputs, labels=torch.tensor([labels.index(str(row.label)) for row in batch])).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    with write_atomically(BERT_DIR) as temporary_path:
        model.save_pretrained(temporary_path)
        tokenizer.save_pretrained(temporary_path)


class BertBaseline:
    """Fine-tuned BERT in transformers."""

    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(ensure_fine_tuned_bert())
        self.model = AutoModelForSequenceClassification.from_pretrained(ensure_fine_tuned_bert()).eval()

    def predict(self, texts: Sequence[str]) -> list[str]:
        """Return the label of each of ``texts``, in batches of ``BATCH_SIZE``."""
        import torch

        labels: list[str] = []
        with torch.inference_mode():
            for batch in batched(texts, BATCH_SIZE, strict=False):
                inputs = self.tokenizer(list(batch), padding=True, return_tensors="pt")
                labels += map(self.model.config.id2label.get, self.model(**inputs).logits.argmax(1).tolist())
        return labels


class FastTextBaseline:
    """fastText on characters and their bigrams, for 50 epochs."""

    def __init__(self) -> None:
        import fasttext

        path = WORK_DIR / "fasttext-train.txt"
        lines = [f"__label__{row.label} {' '.join(row.text.lower())}\n" for row in read_corpus(SMP_TRAINING)]
        random.Random(0).shuffle(lines)
        path.write_text("".join(lines), "utf-8")
        self.model: Any = fasttext.train_supervised(str(path), epoch=50, lr=0.5, wordNgrams=2, thread=1, verbose=0)

    def predict(self, texts: Sequence[str]) -> list[str]:
        """Return the label of each of ``texts``, in a single call."""
        labels, _ = self.model.predict([" ".join(text.lower()) for text in texts])
        return [top_labels[0].removeprefix("__label__") for top_labels in labels]


if __name__ == "__main__":
    fine_tune_bert()
