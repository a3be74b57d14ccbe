"""PPO: collect experience with the current policy, then learn from it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpt.algorithms.choice import choose_function
from mpt.algorithms.losses import LOSSES
from mpt.data.prompts import PromptSet, load_prompts, make_prompts
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.models.roles import Actor, Critic
from mpt.models.scoring import forward_scores, make_microbatches, store_series
from mpt.parallel.layout import Layout
from mpt.rollout.build import build_rollout
from mpt.rollout.collector import Collector, Rollouts
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.reward_config import RewardConfig
from mpt.rollout.rewards import Scores
from mpt.rollout.scorer import Scorer
from mpt.seeds import derive_seed
from mpt.training.config import PPOConfig
from mpt.training.estimation import Estimator
from mpt.training.evaluation import Evaluator
from mpt.training.loop import Trainer
from mpt.training.metrics import Metrics, means
from mpt.training.minibatches import deal_minibatches
from mpt.training.objectives import PolicyObjective, ValueObjective
from mpt.training.output import json_line

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]
# A step in which no sample has a reward makes no update, and reports these as null.
ALWAYS_REPORTED = ("actor/loss", "actor/grad_norm", "critic/loss", "critic/grad_norm")


@dataclass
class Experience:
    samples: list[Sample]
    """This replica's samples that have a reward, with their advantages and returns."""
    metrics: Metrics


class PPOTrainer(Trainer[PPOConfig]):
    """`prompts` and `eval_prompts` take the place of `data.train` and `data.eval`: strings, chats or dict rows.

    `reward_fn` adds to `reward.function`, and `metric_fn` to `eval.function`. `engine` replaces `rollout.engine`.
    """

    def __init__(
        self,
        config: PPOConfig,
        *,
        prompts: Iterable[Any] | None = None,
        eval_prompts: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        reward_fn: Functions = (),
        metric_fn: Functions = (),
        engine: RolloutEngine | None = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(config, layout)
        config, loader, algorithm = self.config, self.loader, self.config.algorithm
        require(prompts is not None or config.data.train, "Set data.train to a file of prompts.")
        require(reward_fn or config.reward.function or config.reward.model, "Set reward.function or reward.model.")
        self.loss = choose_function("algorithm.loss", algorithm.loss, algorithm.loss_args, LOSSES)
        self.estimator = Estimator(algorithm, self.layout.dp)
        critic = loader.companion("critic.path", config.critic.path)
        reference = loader.companion("reference.path", config.reference.path)
        positions = min(origin.config.max_positions for origin in (loader.origin, critic, reference))
        self.prompts = self._prompts(
            "data.train", prompts, config.data.train, positions - config.rollout.max_new_tokens
        )
        self.data_position = 0
        self._build_scoring(eval_prompts, reward_fn, metric_fn, positions)

        self.actor, actor_learner = loader.trained("actor", Actor, loader.origin, None)
        self.critic, critic_learner = loader.trained("critic", Critic, critic, config.critic.lr)
        self.learners = [actor_learner, critic_learner]
        has_reference = algorithm.kl_coef > 0 or algorithm.loss not in LOSSES
        self.reference = loader.reference(self.actor, reference) if has_reference else None
        self._reference_print = loader.fingerprint(reference) if has_reference else None
        engine = engine or build_rollout(config.rollout, self.actor, loader.tokenizer)
        self.collector = Collector(engine, loader.tokenizer, self.layout, positions)
        self.console.say(f"PPO on {config.model.path}: {self.layout}, {loader.precision}, {loader.kernels} kernels")

    def train_step(self) -> Metrics:
        return self.learn(self.collect())

    def collect(self) -> Experience:
        """Generates and scores the next prompts, and estimates advantages."""
        config, rollout = self.config, self.config.rollout
        rows = self.prompts.indices(
            self.data_position, rollout.prompts_per_step, config.train.seed, config.data.shuffle
        )
        seed = derive_seed(config.train.seed, "rollout", self.data_position)
        with self.stopwatch("generate"):
            rollouts = self.collector.generate(self.prompts, rows, rollout.sampling(), seed, self.step)
        with self.stopwatch("reward"):
            scores = self.scorer.score(rollouts.completions, rollout.samples_per_prompt, self.step, config.train.steps)
        for sample, score in zip(rollouts.samples, scores.total, strict=True):
            sample.score = score
        with self.stopwatch("forward"):
            self._add_model_outputs(rollouts.samples)
        with self.stopwatch("estimate"):
            samples = [sample for sample in rollouts.samples if sample.score is not None]
            metrics = self._describe(rollouts, scores) | self.estimator.estimate(samples, self.reference is not None)
            self._save_rollouts(rollouts, scores)
        self.data_position += len(rows)
        return Experience(samples, metrics)

    def learn(self, experience: Experience) -> Metrics:
        """Updates the actor and the critic, and completes the step. Returns all its metrics."""
        config, algorithm, step = self.config, self.config.algorithm, self.step + 1
        actor, critic = self.learners
        history: dict[str, list[float | None]] = defaultdict(list)
        for epoch in range(algorithm.epochs):
            seed = derive_seed(config.train.seed, "minibatches", step, epoch)
            for minibatch in deal_minibatches(experience.samples, algorithm.minibatches, seed, self.layout.dp):
                with self.stopwatch("actor"):
                    microbatches = make_microbatches(minibatch.samples, config.train.microbatch_tokens, self.layout)
                    policy = PolicyObjective(self.loss, config.rollout.temperature, minibatch)
                    update = actor.update(microbatches, policy, step)
                with self.stopwatch("critic"):
                    value = ValueObjective(algorithm.value_clip, algorithm.value_coef, minibatch)
                    update |= critic.update(microbatches, value, step)
                for name, result in update.items():
                    history[name].append(result)
        # Only before the first update does the distance to the sampler measure their disagreement alone.
        history["kl/sampler"] = history["kl/sampler"][:1]
        self.step = step
        metrics = experience.metrics | dict.fromkeys(ALWAYS_REPORTED) | means(history) | self.stopwatch.take()
        return metrics | {"perf/tokens_per_second": (metrics["perf/tokens"] or 0) / (metrics["time/step"] or 1)}

    def evaluate(self) -> Metrics:
        return self.evaluator.run(self.collector, self.step, self.console)

    def job_state(self) -> dict[str, Any]:
        sets = {"data.train": self.prompts} | {f"data.eval.{n}".strip("."): s for n, s in self.evaluator.sets.items()}
        return {
            "data": {key: prompts.fingerprint for key, prompts in sets.items()},
            "data_position": self.data_position,
            "reference": self._reference_print,
            **self.estimator.state(),
        }

    def restore_job(self, state: dict[str, Any], is_resume: bool) -> None:
        data = self.job_state()["data"]
        changed = [key for key in data | state["data"] if data.get(key) != state["data"].get(key)]
        require(
            not (is_resume and changed),
            f"The content of {' and '.join(changed)} has changed since the checkpoint. "
            "Choose another output, with train.init_from to carry on from the checkpoint.",
        )
        is_deliberate = not is_resume and self.config.reference.path
        require(
            is_deliberate or len({state["reference"], self._reference_print} - {None}) <= 1,
            "The reference model's weights are not those that the checkpoint was trained against. "
            "Put the original back, or start another output with train.init_from and reference.path.",
        )
        self.data_position = state["data_position"]
        self.estimator.restore(state)
        self.collector.forget_version()

    def _prompts(self, key: str, rows: Iterable[Any] | None, source: Any, room: int) -> PromptSet:
        read, given = (load_prompts, source) if rows is None else (make_prompts, rows)
        prompts = read(given, self.loader.tokenizer, self.config.data, room)
        if prompts.dropped or prompts.cut:
            self.console.say(f"{key}: {prompts.dropped} overlong prompts dropped, {prompts.cut} cut")
        return prompts

    def _build_scoring(self, eval_prompts: Any, reward_fn: Functions, metric_fn: Functions, positions: int) -> None:
        config = self.config
        given = config.data.eval if eval_prompts is None else eval_prompts
        named = given if isinstance(given, Mapping) else {} if given is None else {"": given}
        room = positions - config.eval.sampling(config.rollout).max_new_tokens
        sets = {
            str(name): self._prompts("data.eval", None if eval_prompts is None else each, each, room)
            for name, each in named.items()
        }
        require(sets or not (config.eval.metric or config.eval.function or metric_fn), "Evaluation needs data.eval.")
        tokens = config.train.microbatch_tokens
        self.scorer = Scorer(config.reward, _weighted(reward_fn), self.layout, tokens, **self.loader.options)
        reported = Scorer(
            RewardConfig(config.eval.function, timeout=config.reward.timeout), _weighted(metric_fn), self.layout
        )
        self.evaluator = Evaluator(config, sets, self.scorer, reported)
        self.scorer.functions.check(self.prompts[0])
        for prompts in sets.values():
            self.scorer.functions.check(prompts[0])
            reported.functions.check(prompts[0])

    def _add_model_outputs(self, samples: list[Sample]) -> None:
        microbatches = make_microbatches(samples, self.config.train.microbatch_tokens, self.layout)
        models = {"values": self.critic.model, "ref_logprobs": self.reference}
        if any("sampler_logprobs" not in sample.series for sample in samples):
            models["sampler_logprobs"] = self.actor.model
        for name, model in models.items():
            if model is not None:
                store_series(samples, name, forward_scores(model, microbatches, self.config.rollout.temperature)[:, 0])
        for sample in samples:
            sample.series["old_logprobs"] = sample.series["sampler_logprobs"]

    def _describe(self, rollouts: Rollouts, scores: Scores) -> Metrics:
        samples, dp = rollouts.samples, self.layout.dp
        values: dict[str, Sequence[float | None]] = {
            "reward/mean": scores.total,
            **{f"reward/function/{name}": terms for name, terms in scores.terms.items()},
            **{f"reward/logged/{name}": logged for name, logged in scores.metrics.items()},
            "rollout/length": [len(sample.completion_ids) for sample in samples],
            "rollout/cut_share": [sample.finish_reason == "length" for sample in samples],
        }
        tokens = sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples)
        tokens, excluded = map(sum, zip(*dp.gather_objects((tokens, scores.total.count(None))), strict=True))
        return means(values, dp) | {"reward/excluded": excluded, "perf/tokens": tokens}

    def _save_rollouts(self, rollouts: Rollouts, scores: Scores) -> None:
        if self.output and self.config.train.save_rollouts and self.layout.replica.is_first:
            shares = self.layout.dp.stream_to_first("".join(map(json_line, rollouts.records(scores))))
            if self.layout.dp.is_first:
                self.output.write_rollouts(self.step + 1, shares)


def _weighted(functions: Functions) -> list[tuple[Callable[..., Any], float]]:
    return [(function, 1.0) for function in ([functions] if callable(functions) else functions)]
