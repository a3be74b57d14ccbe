"""What an RL run is asked to do: its prompts and its rewards. They are checked before any weights load."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpt.config.data import keyed_sets
from mpt.config.reward import RewardConfig
from mpt.config.rl import RLConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.examples import BATCH_ROWS
from mpt.data.order import RowOrder, row_order
from mpt.data.prompts import Prompt, PromptSet, renamed_tables
from mpt.data.readers import read_tables, stream_tables
from mpt.data.sources import Sources
from mpt.data.stored_rows import has_rows
from mpt.data.table import Renames, Table
from mpt.data.token_cache import TokenisedSet
from mpt.errors import printable, require
from mpt.reporting.console import Console
from mpt.reporting.preview import CLOSE, OPEN, epochs_line, size_line, source_lines
from mpt.rewards.background import BackgroundCalls
from mpt.rewards.by_source import check_rewards_of_sources
from mpt.rewards.functions import RewardFunctions, WeightedFunction
from mpt.rewards.scorer import Scorer, own_workers
from mpt.rollout.tool_agent import Environments, ToolAgent
from mpt.rollout.tools import Tool
from mpt.training.data_sets import DataSets
from mpt.training.length import DataProgress, run_length
from mpt.training.loader import ModelLoader
from mpt.training.rl.evaluation import Evaluator
from mpt.training.rl.failures import FailurePolicy
from mpt.training.tokenising import Sets, tokenise_once

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]


@dataclass(frozen=True)
class Given:
    """What Python code passed in the place of keys."""

    prompts: Iterable[Any] | None
    eval_prompts: Any
    reward_fn: Functions
    metric_fn: Functions
    tools: Sequence[Tool] = ()
    environment_factory: Environments | None = None


class Task:
    def __init__(self, config: RLConfig, given: Given, loader: ModelLoader, positions: int, console: Console) -> None:
        """`positions` is the longest sample that all of the run's models can read."""
        agent = self.agent = ToolAgent.of(config.rollout, given.tools, given.environment_factory)
        has_environments = bool(agent and agent.has_environments)
        lacks_prompts = loader.trains and given.prompts is None and not config.data.train
        if has_environments and lacks_prompts:
            # The environment's reset supplies each prompt.
            given = replace(given, prompts=[{"prompt": None}])
        require(has_environments or not lacks_prompts, "Set data.train to a file of prompts.")
        reward = config.reward
        has_episode_rewards = config.rollout.function or (agent and agent.reward_names)
        has_reward = given.reward_fn or reward.function or reward.by_source or reward.model or has_episode_rewards
        self.has_reward = bool(has_reward)
        require(has_reward or config.has_teacher, "Set reward.function or reward.model.")
        require(has_reward or not config.data.skip_solved_after, "data.skip_solved_after needs a reward.")
        require(reward.model or reward.model_label is None, "reward.model_label is set, but reward.model is not.")
        self.config = config
        self.layout = loader.layout
        self.tokenizer = loader.tokenizer
        self._is_multimodal = loader.origin.is_multimodal
        self.positions = positions
        self.console = console

        self._files, self._given_tables = _data_sources(config, given)
        self._unread_training = None if loader.trains else self._files.pop("data.train", None)
        self.data = DataSets(loader, console, self._read_sets)
        # These too end a completion, and are hidden from its text.
        self.tokenizer.end_ids.update(loader.origin.config.eos_ids)
        loader.definitions["model.path"] = f"ends at {sorted(self.tokenizer.end_ids)}"
        self._say_what_is_unused()
        wants_evaluation = config.eval.metric or config.eval.function or given.metric_fn
        require(self._evaluation_sets or not wants_evaluation, "Evaluation needs data.eval.")

        rewards = RewardFunctions(reward, _weighted(given.reward_fn))
        reported_config = RewardConfig(config.eval.function, timeout=reward.timeout, retries=reward.retries)
        reported = RewardFunctions(reported_config, _weighted(given.metric_fn))
        for functions in (rewards, reported):
            # An episode can supply columns that the data lacks.
            functions.episodes_add_columns = bool(config.rollout.function)
            functions.has_environments = has_environments
        if agent:
            agent.keeps_environments = bool(rewards.all or reported.all)
        self._check_reward_arguments(rewards, reported)
        check_rewards_of_sources(
            rewards, self.data.sets, config.data.weights, bool(has_episode_rewards) or config.has_teacher
        )

        # The workers start now, and import the user's code while the models load.
        workers = own_workers(reward.workers, self.layout)
        self.background = BackgroundCalls(reward, [*rewards.all, *reported.all], workers)
        self.scorer = Scorer(rewards, self.background, self.layout, self.planned_steps)
        reporter = Scorer(reported, self.background, self.layout, self.planned_steps, counts_episode_rewards=False)
        self.failures = FailurePolicy(config.rollout.max_failure_share, self.layout.dp, console)
        self.evaluator = Evaluator(config, self._evaluation_sets, self.tokenizer, self.scorer, reporter, self.failures)

    @property
    def prompts(self) -> PromptSet:
        return self.data.sets["data.train"]

    @property
    def sources(self) -> Sources:
        """Those of the training prompts. A trainer that only evaluates has none."""
        return self.prompts.sources if "data.train" in self.data.sets else Sources([], np.zeros(0, np.int32))

    @functools.cached_property
    def order(self) -> RowOrder:
        data = self.config.data
        return row_order(self.sources, data.weights, self.config.train.seed if data.shuffle else None)

    @property
    def planned_steps(self) -> int:
        start = DataProgress(len(self.order), self.config.rollout.prompts_per_step)
        return run_length(self.config.train, start).planned

    def prompt_at(self, position: int) -> Prompt:
        """The prompt at this position of the endless data order."""
        return self.prompts[self.row_at(position)]

    def row_at(self, position: int) -> int:
        return int(self.order.rows([position])[0])

    def preview(self) -> list[str]:
        config = self.config
        steps, batch = self.planned_steps, config.rollout.prompts_per_step
        placeholder = f"{OPEN}up to {config.rollout.max_new_tokens:,} sampled tokens{CLOSE}"
        return [
            *(size_line(key, len(each), "prompts", each.lengths) for key, each in self.data.sets.items()),
            *source_lines(self.prompts.sources, config.data.weights, "prompts", steps * batch),
            epochs_line(len(self.order), "prompts", steps, batch),
            f"The first prompt, with what is trained in {OPEN}brackets{CLOSE}:",
            printable(self.tokenizer.ids_to_text(self.prompt_at(0).ids.tolist())) + placeholder,
        ]

    def restore(self, state: dict[str, Any], is_resume: bool) -> None:
        self.data.restore(state, is_resume)
        self.evaluator.sets = self._evaluation_sets

    @property
    def _evaluation_sets(self) -> dict[str, PromptSet]:
        """The evaluation sets by name. A lone set has the name ""."""
        sets = self.data.sets
        return {key.removeprefix("data.eval").removeprefix("."): sets[key] for key in sets if key != "data.train"}

    def _read_sets(self, renderer: ChatRenderer) -> dict[str, PromptSet]:
        config = self.config
        if self.agent:
            self.agent.fit_to(renderer)
        evaluation_tokens = config.eval.sampling(config.rollout).max_new_tokens
        files, given = self._files, self._given_tables
        rooms = dict.fromkeys(files | given, self.positions - evaluation_tokens)
        rooms["data.train"] = self.positions - config.rollout.max_new_tokens

        @functools.cache
        def all_tables() -> dict[str, list[Table]]:
            as_read = {key: read_tables(source) for key, source in files.items()} | given
            unread = stream_tables(self._unread_training, BATCH_ROWS) if self._unread_training else ()
            return renamed_tables(as_read, config.data.columns, self._is_multimodal, unread)

        def prompt_set(key: str, tokenised: TokenisedSet | None = None) -> PromptSet:
            if key in given:
                tables = list(map(Renames(config.data.columns).apply, given[key]))
            else:
                tables = [] if tokenised and has_rows(tokenised.arrays) else all_tables()[key]
            return PromptSet(tables, self.tokenizer, config.data, rooms[key], renderer, self.agent, tokenised)

        def tokenise() -> Sets:
            # Every rank holds the rows from Python anyway. Those of files go with the tokens, and no other rank reads.
            return {key: prompt_set(key).tokenised(with_rows=key in files) for key in all_tables()}

        job = ["prompts", rooms, self.agent.description if self.agent else None, self._is_multimodal]
        world = self.layout.world
        sets = tokenise_once(tokenise, renderer, config.data, world, self.console, sources=files, tables=given, job=job)
        return _with_evaluation_sources({key: prompt_set(key, each) for key, each in sets.items()}, config)

    def _say_what_is_unused(self) -> None:
        for key, prompts in self.data.sets.items():
            self.data.say_what_is_left_out(key, "prompts", prompts.dropped, prompts.cut, prompts.unused)
        if "data.train" in self.data.sets and (names := self.prompts.other_columns):
            self.console.say(f"data.train: reward functions can read these columns: {names!s:.300}")

    def _check_reward_arguments(self, rewards: RewardFunctions, reported: RewardFunctions) -> None:
        first_rows = {key: prompts[0] for key, prompts in self.data.sets.items()}
        training_row = first_rows.pop("data.train", None)
        for note in rewards.check_sets(training_row, first_rows) + reported.check_sets(None, first_rows):
            self.console.say(note)


def _data_sources(config: RLConfig, given: Given) -> tuple[dict[str, Any], dict[str, list[Table]]]:
    """By each set's key, its files or its rows from Python. Those are kept, since they may come from an iterator."""
    data = config.data
    files = keyed_sets(data.train if given.prompts is None else None, data.eval if given.eval_prompts is None else None)
    rows = keyed_sets(given.prompts, given.eval_prompts)
    return files, {key: [Table.from_python("prompts", each, "prompt")] for key, each in rows.items()}


def _with_evaluation_sources(sets: dict[str, PromptSet], config: RLConfig) -> dict[str, PromptSet]:
    """Only the keys decide this, since `mpt eval` must agree with the run and does not read its training data."""
    for key, prompts in sets.items():
        if key.startswith("data.eval."):
            prompts.sources = prompts.sources.in_evaluation_set(key.removeprefix("data.eval."), config.named_sources)
    return sets


def _weighted(functions: Functions) -> list[WeightedFunction]:
    return [(function, 1.0) for function in ([functions] if callable(functions) else functions)]
