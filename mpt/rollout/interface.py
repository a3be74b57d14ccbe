"""What a trainer asks of a rollout engine. These records are padded; the trainer packs them at once."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.config.generation import SamplingConfig
from mpt.data.sample import Sample
from mpt.errors import require


def _check_padded(name: str, ids: Tensor, **aligned: Tensor | None) -> None:
    require(ids.ndim == 2, f"{name} must be 2-D, not {tuple(ids.shape)}.")
    for other, tensor in aligned.items():
        if tensor is not None:
            require(tensor.shape == ids.shape, f"{other} {tuple(tensor.shape)} does not match {tuple(ids.shape)}.")


def right_padded(rows: Sequence[Sequence[float] | np.ndarray], fill: float, dtype: type) -> Tensor:
    table: np.ndarray = np.full((len(rows), max(map(len, rows), default=0)), fill, dtype)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


@dataclass
class RolloutRequest:
    """Left-padded prompts `[B, P]`."""

    prompt_ids: Tensor
    prompt_attention_mask: Tensor
    seeds: Sequence[int] | None = None
    """One for each prompt. An engine that uses them gives the same samples on any layout and after a resume."""

    def __post_init__(self) -> None:
        _check_padded("prompt_ids", self.prompt_ids, prompt_attention_mask=self.prompt_attention_mask)

    @staticmethod
    def of(prompts: Sequence[np.ndarray], pad_id: int, seeds: Sequence[int] | None = None) -> "RolloutRequest":
        padded = right_padded([prompt[::-1] for prompt in prompts], -1, np.int64).flip(1)
        return RolloutRequest(padded.masked_fill(padded < 0, pad_id), (padded >= 0).long(), seeds)

    @property
    def prompts(self) -> list[np.ndarray]:
        rows = zip(self.prompt_ids.cpu().numpy(), self.prompt_attention_mask.cpu().bool().numpy(), strict=True)
        return [ids[mask] for ids, mask in rows]


@dataclass
class RolloutBatch:
    """Prompts with their responses, `[B, S]` like the optional tensors. A prompt's samples are adjacent."""

    input_ids: Tensor
    attention_mask: Tensor
    response_start_idx: Tensor
    logprobs: Tensor | None = None
    """Of each token itself, in the full distribution at the sampling temperature. Recomputed when absent."""
    loss_mask: Tensor | None = None
    """0 on response tokens that the model did not sample, such as a tool's output."""
    weight_versions: Tensor | None = None
    finish_reasons: Sequence[str] | None = None
    """stop or length. When absent, length is a response that has max_new_tokens and no end token as its last."""
    routes: Tensor | None = None
    """`[B, S, routed layers, top_k]`: the experts that each token went through, or -1 where they are not known."""

    def __post_init__(self) -> None:
        optional = {"logprobs": self.logprobs, "loss_mask": self.loss_mask, "weight_versions": self.weight_versions}
        _check_padded("input_ids", self.input_ids, attention_mask=self.attention_mask, **optional)
        starts, rows = self.response_start_idx, self.batch_size
        require(starts.shape == (rows,), f"response_start_idx must be 1-D of length {rows}, not {tuple(starts.shape)}.")
        require(((starts >= 0) & (starts <= self.seq_len)).all(), f"response_start_idx must be in [0, {self.seq_len}].")
        require(
            self.finish_reasons is None or len(self.finish_reasons) == rows, f"finish_reasons must have {rows} items."
        )
        if self.routes is not None:
            is_aligned = self.routes.ndim == 4 and self.routes.shape[:2] == self.input_ids.shape
            require(
                is_aligned and not self.routes.is_floating_point(),
                f"routes must be integers [{rows}, {self.seq_len}, routed layers, top_k], "
                f"not {self.routes.dtype} {list(self.routes.shape)}.",
            )

    @staticmethod
    def of(request: RolloutRequest, samples: Sequence[Sample], pad_id: int) -> "RolloutBatch":
        """Every response starts at the request's width. The samples have versions and the sampler's log-probs."""
        copies, width = len(samples) // max(1, len(request.prompt_ids)), request.prompt_ids.shape[1]
        ids, mask = (each.repeat_interleave(copies, 0) for each in (request.prompt_ids, request.prompt_attention_mask))

        def table(rows: Sequence[Any], fill: float, dtype: type) -> Tensor:
            return right_padded(rows, fill, dtype).to(ids.device)

        tokens = table([sample.completion_ids for sample in samples], -1, np.int64)
        logprobs = table([sample.sampler_logprobs for sample in samples], 0, np.float32)
        return RolloutBatch(
            input_ids=torch.cat((ids, tokens.masked_fill(tokens < 0, pad_id)), dim=1),
            attention_mask=torch.cat((mask, (tokens >= 0).to(mask.dtype)), dim=1),
            response_start_idx=torch.full((len(samples),), width, device=ids.device),
            logprobs=F.pad(logprobs, (width, 0)),
            weight_versions=F.pad(table([sample.versions for sample in samples], 0, np.int32), (width, 0)),
            finish_reasons=[sample.finish_reason for sample in samples],
        )

    @property
    def batch_size(self) -> int:
        return self.input_ids.shape[0]

    @property
    def seq_len(self) -> int:
        return self.input_ids.shape[1]

    def samples(
        self, groups: Sequence[int], max_new_tokens: int, end_ids: Collection[int] | int | None
    ) -> list[Sample]:
        """The rows without their padding. `groups` has an id for each row. `end_ids` are the tokens that end a text."""
        end_ids = end_ids if isinstance(end_ids, Collection) else () if end_ids is None else (end_ids,)
        ids, real = self.input_ids.cpu().numpy().astype(np.int32), self.attention_mask.cpu().bool().numpy()
        answers = np.arange(self.seq_len) >= self.response_start_idx.cpu().numpy()[:, None]
        trained = real if self.loss_mask is None else self.loss_mask.cpu().bool().numpy()
        logprobs = None if self.logprobs is None else self.logprobs.detach().float().cpu().numpy()
        versions = None if self.weight_versions is None else self.weight_versions.cpu().numpy()
        routes = None if self.routes is None else self.routes.cpu().numpy()
        samples = []
        for row, group in enumerate(groups):
            own = real[row] & answers[row]
            sample = Sample(ids[row, real[row] & ~answers[row]], ids[row, own], trained[row, own], group)
            was_cut = own.sum() >= max_new_tokens and sample.completion_ids[-1] not in end_ids
            sample.finish_reason = self.finish_reasons[row] if self.finish_reasons else "length" if was_cut else "stop"
            sample.versions = None if versions is None else versions[row, own]
            if logprobs is not None:
                sample.sampler_logprobs = np.where(sample.loss_mask, logprobs[row, own], np.float32(0))
            if routes is not None:
                # A sample stores a row's routes with the next token, so the last token's are not needed.
                sample.prompt_routes, sample.routes = np.split(
                    routes[row, real[row]][:-1], [len(sample.prompt_ids) - 1]
                )
            samples.append(sample)
        return samples


class RolloutEngine(ABC):
    """Each rank of a replica that has prompts calls the engine with them. The first rank's samples count."""

    name: str = "custom"

    @abstractmethod
    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch: ...

    @abstractmethod
    def sync_weights(self, step: int) -> None:
        """Called when the actor's weights have changed, before the next `generate`. `step` is their version."""

    def shutdown(self) -> None:  # noqa: B027
        """Frees what the engine holds."""
