"""Compares lm-eval's `local-completions` on `mpt serve` with its `hf` backend: python -m tools.check_lm_eval [MODEL]

Needs `pip install "lm-eval[api]"`. The task is made up here, so no data set is downloaded.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval

from tests.generation.serving import serving

TOLERANCE = 1e-3
# The first ending is the right one.
QUESTIONS = {
    "The President of the United": ["States", "Kingdom", "bananas"],
    "Thank you very": ["much", "little indeed", "table"],
    "Water freezes when it gets very": ["cold", "hot and dry", "loud"],
    "She poured a cup of": ["coffee", "bricks and mortar", "Tuesday"],
    "Monday, Tuesday, Wednesday,": ["Thursday", "Sunday, Monday", "March"],
    "A café in São Paulo sells": ["crème brûlée", "月", "nothing\nat all"],
    "The train was late, so " * 20 + "the train was": ["late", "early", "a long way from home"],
    "New York": ["City", "Village Green", "Ocean"],
}


def evaluate(folder: Path, backend: str, arguments: dict[str, Any]) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and each ending's log-likelihood and whether it is the greedy one."""
    rows = [{"text": text, "endings": endings} for text, endings in QUESTIONS.items()]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    result = lm_eval.simple_evaluate(backend, arguments, [task], batch_size=4, device="cpu", bootstrap_iters=0)
    answers = [answer for sample in result["samples"]["endings"] for answer in sample["filtered_resps"]]
    return result["results"]["endings"]["acc,none"], answers


def main(model: str = "distilbert/distilgpt2") -> None:
    with tempfile.TemporaryDirectory() as folder, serving(model) as server:
        arguments = {"model": model, "base_url": f"{server.url}/v1/completions", "max_length": 1024}
        served_accuracy, served = evaluate(Path(folder), "local-completions", arguments)
        accuracy, direct = evaluate(Path(folder), "hf", {"pretrained": model, "dtype": "float32"})
    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served, direct, strict=True))
    flags = [[is_greedy for _, is_greedy in answers] for answers in (served, direct)]
    print(f"{len(served)} log-likelihoods, largest difference {gap:.1e}")
    print(f"accuracy {served_accuracy:.3f} and {accuracy:.3f}; greedy endings {sum(flags[0])} and {sum(flags[1])}")
    if gap > TOLERANCE or flags[0] != flags[1]:
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
