"""A teacher's distributions in a small form: its last hidden states, and its head where the student's is."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpt.data.sample import Sample
from mpt.models.batch import upload
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, forward_rows, scored_rows
from mpt.parallel.layers import VocabParallelEmbedding
from mpt.parallel.layout import Layout
from mpt.parallel.weights import WeightSource, fill_weights


def detach_head(teacher: GPTModel, weights: WeightSource, student: Layout) -> nn.Parameter | None:
    """Takes the head out of the teacher, and returns it in the student's vocabulary split, on its last stage."""
    teacher.head = None
    if not teacher.layout.pp.is_first:
        teacher.embedding = None
    if not student.pp.is_last:
        return None
    config = teacher.config
    width = config.embedding_size or config.hidden_size
    table = VocabParallelEmbedding(config.vocab_size, width, student, dtype=teacher.dtype).requires_grad_(False)
    fill_weights(nn.ModuleDict({"embedding" if teacher.is_tied else "head": table}), student, weights)
    return table.weight


def hidden_states(
    teacher: GPTModel, samples: Sequence[Sample], microbatches: Sequence[Microbatch]
) -> Iterator[tuple[Sample, np.ndarray]]:
    """Each sample with the value of its `teacher_hidden`."""

    def head(microbatch: Microbatch, hidden: Tensor) -> Tensor:
        # Each micro-batch leaves the device at once, since a step's hidden states may not fit there.
        return microbatch.joined(scored_rows(teacher, microbatch, hidden)).cpu().view(torch.uint8)

    rows = forward_rows(teacher, microbatches, head)
    stops = np.cumsum([np.count_nonzero(sample.loss_mask) for sample in samples], dtype=np.int64)
    for sample, own in zip(samples, np.split(rows, stops)[:-1], strict=True):
        yield sample, own.reshape(-1)


def taught_rows(microbatch: Microbatch, is_taught: Sequence[bool], head: Tensor) -> tuple[Tensor, Tensor]:
    """For the teacher of the chosen samples: its places among the N scored tokens, and its hidden states there."""
    samples = microbatch.samples
    row_bytes = head.shape[1] * head.element_size()
    counts = np.array([np.count_nonzero(sample.loss_mask) for sample in samples], np.int64)
    is_chosen = np.repeat(np.array(is_taught, bool), counts)
    is_here = microbatch.is_scored_here
    places = upload(np.flatnonzero(is_chosen[is_here]), microbatch.device)
    if not len(places):
        return places, head[:0]
    runs = [each.teacher_hidden for each, chosen in zip(samples, is_taught, strict=True) if chosen]
    rows = np.concatenate([run for run in runs if run is not None]).reshape(-1, row_bytes)
    if microbatch.cp.size > 1:
        rows = rows[is_here[is_chosen]]
    return places, upload(rows, microbatch.device).view(head.dtype)
