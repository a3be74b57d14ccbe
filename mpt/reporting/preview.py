"""What `--dry-run` shows of the data: how much there is, and one example as the model will see it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mpt.data.sample import Sample
from mpt.data.sources import Sources
from mpt.data.tokenizer import Tokenizer
from mpt.errors import printable

OPEN = "⟦"
CLOSE = "⟧"
_MAX_SPAN_CHARACTERS = 3000
_MAX_SPANS = 40
_MAX_SEQUENCES = 4


def size_line(key: str, rows: int, unit: str, lengths: np.ndarray) -> str:
    sequences = f" in {len(lengths):,} sequences" if len(lengths) != rows else ""
    low, middle, high = (int(each) for each in np.percentile(lengths, [0, 50, 100]))
    return f"{key}: {rows:,} {unit}{sequences}; tokens: shortest {low:,}, median {middle:,}, longest {high:,}"


def epochs_line(rows: int, unit: str, steps: int, batch: int) -> str:
    return f"{rows:,} {unit}: {steps:,} steps of {batch:,} are {steps * batch / rows:,.2f} epochs"


def source_lines(sources: Sources, weights: Mapping[str, float], unit: str, draws: int) -> list[str]:
    """Each source's part of the `draws` rows that the run plans to read."""
    sizes = sources.sizes()
    total = sum((weights or sizes).values())
    lines = []
    for name in sources.reported():
        share = (weights or sizes)[name] / total
        epochs = draws * share / sizes[name]
        lines.append(f"{printable(name, 200)}: {sizes[name]:,} {unit}, {share:.1%} of the mix, {epochs:,.2f} epochs")
    return lines


def example_lines(tokenizer: Tokenizer, samples: Sequence[Sample], titles: Iterable[str]) -> list[str]:
    lines = []
    for sample, title in zip(samples[:_MAX_SEQUENCES], titles, strict=False):
        lines += [f"--- {title} ---", marked_text(tokenizer, sample)]
    if len(samples) > _MAX_SEQUENCES:
        lines.append(f"--- and {len(samples) - _MAX_SEQUENCES:,} more sequences ---")
    return lines


def marked_text(tokenizer: Tokenizer, sample: Sample) -> str:
    """The sample's text, with brackets around the tokens that are trained."""
    ids = np.concatenate([sample.prompt_ids, sample.completion_ids]).tolist()
    trained = np.concatenate([np.zeros(len(sample.prompt_ids), bool), sample.loss_mask])
    edges = [0, *np.flatnonzero(np.diff(trained)) + 1, len(ids)]
    spans = []
    for start, stop in itertools.islice(itertools.pairwise(edges), _MAX_SPANS):
        text = tokenizer.continued_text(ids[start:stop]) if start else tokenizer.ids_to_text(ids[:stop])
        text = printable(text, _MAX_SPAN_CHARACTERS)
        spans.append(f"{OPEN}{text}{CLOSE}" if trained[start] else text)
    return "".join(spans) + (" [...]" if len(edges) - 1 > _MAX_SPANS else "")
