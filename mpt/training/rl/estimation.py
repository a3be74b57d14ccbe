"""From scored samples to advantages and returns, with the controllers that adapt along the way."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mpt.algorithms.advantages import ADVANTAGES, SAMPLE_LEVEL, AdvantageInput, Term, token_rewards, whiten
from mpt.algorithms.choice import choose_function
from mpt.algorithms.controllers import RunningMoments, adapt_kl_coef
from mpt.algorithms.rounding import ABSOLUTE_ROUNDING, LOGPROB_ROUNDING, are_equal
from mpt.config.algorithm import AlgorithmConfig
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.parallel.axis import Axis
from mpt.reporting.metrics import Metrics, means
from mpt.rollout.interface import right_padded


def without_cut_tokens(samples: Sequence[Sample]) -> list[Sample]:
    """A sample that a length limit ended is replaced by a copy that trains nothing. The logs keep the original."""
    return [
        replace(sample, loss_mask=np.zeros_like(sample.loss_mask)) if sample.finish_reason == "length" else sample
        for sample in samples
    ]


@dataclass(frozen=True)
class Estimate:
    metrics: Metrics
    is_at_reference: bool = False
    """The loss is to take the actor for its reference, because the KL between them would only pass on rounding."""


class Estimator:
    def __init__(self, config: AlgorithmConfig, dp: Axis, precision: str) -> None:
        self.config, self.dp, self.precision = config, dp, precision
        self.advantage = choose_function("algorithm.advantage", config.advantage, config.advantage_args, ADVANTAGES)
        self.kl_factor = 1.0
        """What the adaptive controller has multiplied `kl_coef` by."""
        self.rewards = RunningMoments()

    @property
    def kl_coef(self) -> float:
        return self.config.kl_coef * self.kl_factor

    @property
    def _reward_scale(self) -> float:
        return self.rewards.deviation if self.config.reward_scale == "running" else self.config.reward_scale

    def state(self) -> dict[str, Any]:
        return {"kl_factor": self.kl_factor, "rewards": asdict(self.rewards)}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl_factor = state["kl_factor"] if self.config.kl_target else 1.0
        self.rewards = RunningMoments(**state["rewards"])

    def estimate(
        self, samples: Sequence[Sample], has_reference: bool, has_critic: bool, equals_reference: bool
    ) -> Estimate:
        """Adds advantages and returns to this rank's samples, which all have a score.

        `equals_reference` says that the actor has the reference's weights.
        """

        def table(field: Callable[[Sample], Any]) -> torch.Tensor:
            return right_padded(list(map(field, samples)), 0, np.float32)

        config = self.config
        mask = right_padded([sample.loss_mask for sample in samples], False, bool)
        values = table(lambda sample: sample.values) if has_critic else torch.zeros(mask.shape)
        log_ratios = torch.zeros_like(values)
        if has_reference:
            log_ratios = table(lambda sample: sample.old_logprobs) - table(lambda sample: sample.ref_logprobs)
            log_ratios = log_ratios.where(mask, 0)
        scores, all_scores = self._shape_scores([sample.score for sample in samples])
        kl_coef = self.kl_coef
        kl_is_rounding = has_reference and (equals_reference or self._is_rounding(log_ratios[mask]))
        # GAE is whitened over the whole step, so there a rounding-size KL is harmless if any rewards differ.
        has_signal = config.advantage == "gae" and bool(all_scores) and not are_equal(all_scores)
        pays_kl = config.kl_in == "reward" and not equals_reference and (has_signal or not kl_is_rounding)
        rewards = token_rewards(scores, log_ratios * (kl_coef if pays_kl else 0), mask)
        # Spreading a score over turns rounds its sum, and a group of equal scores would then have advantages.
        if config.advantage not in SAMPLE_LEVEL and any(sample.turn_rewards is not None for sample in samples):
            rewards += self._shift_to_turns(samples, mask)
        groups = torch.tensor([sample.group for sample in samples], dtype=torch.int64)
        result = self.advantage(
            AdvantageInput(rewards, scores, values, mask, groups, self._sum_over_ranks, _terms(samples))
        )
        advantages, returns = _checked(result, mask)
        if config.whiten_advantages:
            advantages = whiten(advantages, mask, self._sum_over_ranks)
        for sample, own_advantages, own_returns in zip(samples, advantages.numpy(), returns.numpy(), strict=True):
            length = len(sample.loss_mask)
            sample.advantages, sample.returns = own_advantages[:length], own_returns[:length]

        observed = {"kl/ref": log_ratios.sum(1)[mask.any(1)].tolist() if has_reference else []}
        if has_critic:
            observed |= {"critic/value": values[mask].tolist(), "critic/return": returns[mask].tolist()}
        metrics = means(observed, self.dp)
        if config.kl_target and metrics["kl/ref"] is not None:
            adaptation = metrics["kl/ref"], config.kl_target, len(all_scores), config.kl_horizon
            self.kl_factor = adapt_kl_coef(self.kl_factor, *adaptation)
        # Beside real advantages, a rounding-size KL gradient is harmless. Alone, Adam would make a full step of it.
        is_at_reference = equals_reference or (kl_is_rounding and not self._sum_over_ranks(advantages.count_nonzero()))
        return Estimate(metrics | {"kl/coef": kl_coef}, is_at_reference)

    def _shift_to_turns(self, samples: Sequence[Sample], mask: torch.Tensor) -> torch.Tensor:
        """`[S, L]`: each turn's scaled reward on its own token, less their sum on the last trained token."""
        rows = [() if sample.turn_rewards is None else sample.turn_rewards for sample in samples]
        given = right_padded(rows, 0, np.float32)
        by_turn = F.pad(given, (0, mask.shape[1] - given.shape[1])) * mask / self._reward_scale
        return by_turn - token_rewards(by_turn.sum(1), torch.zeros_like(by_turn), mask)

    def _is_rounding(self, log_ratios: torch.Tensor) -> bool:
        """Whether the step's log-ratios are no larger than those between two passes over the same weights."""
        own = torch.tensor([log_ratios.double().square().sum(), len(log_ratios)], dtype=torch.float64)
        squares, count = self._sum_over_ranks(own)
        return bool(squares <= count * LOGPROB_ROUNDING[self.precision] ** 2)

    def _sum_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.dp.sum_(tensor.clone())

    def _shape_scores(self, scores: Sequence[float | None]) -> tuple[torch.Tensor, list[float]]:
        """This rank's scores, clipped and scaled; and those of all ranks, clipped."""
        limit = self.config.reward_clip or np.inf
        clipped = np.array(scores, np.float64).clip(-limit, limit)
        clipped[np.abs(clipped) <= ABSOLUTE_ROUNDING] = 0
        everyone = np.concatenate(self.dp.gather_objects(clipped)).tolist()
        self.rewards.update(everyone)
        return torch.from_numpy(clipped / self._reward_scale).float(), everyone


def _terms(samples: Sequence[Sample]) -> dict[str, Term]:
    tables: dict[str, np.ndarray] = {}
    for place, sample in enumerate(samples):
        for name, value, weight in sample.reward_terms:
            if name not in tables:
                tables[name] = np.stack([np.full(len(samples), np.nan), np.zeros(len(samples))])
            tables[name][:, place] = value, weight
    # The order of a sum must not depend on which samples a rank has.
    return {name: Term(*torch.from_numpy(tables[name])) for name in sorted(tables)}


def _checked(result: Any, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    is_pair = isinstance(result, tuple) and len(result) == 2
    require(
        is_pair and all(isinstance(each, torch.Tensor) and each.shape == mask.shape for each in result),
        f"algorithm.advantage must return advantages and returns, each of the mask's shape {tuple(mask.shape)}.",
    )
    advantages, returns = (each.detach().float().where(mask, 0) for each in result)
    require((advantages + returns).isfinite().all(), "An advantage or a return is not finite.")
    return advantages, returns
