"""Training time on SMP 2017 with data/kb, against fine-tuning BERT, including start-up."""

import sys

from benchmarks.harness import ResultStore, run_timed
from benchmarks.models import train_smp_model

if __name__ == "__main__":
    results = ResultStore("training_time")
    baseline = run_timed(sys.executable, "-m", "benchmarks.baselines")
    results.save("fine-tuned BERT", baseline.to_json())
    for preset in ("accurate", "paper", "fast"):
        usage = train_smp_model(preset, seed=0)
        ratio = round(usage.cpu_seconds / baseline.cpu_seconds, 3)
        results.save(preset, usage.to_json() | {"cpu_time_over_baseline": ratio})
