"""The jobs whose loss is next-token cross-entropy: SFT and pretraining."""

import contextlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from mpt.algorithms.losses import LossResult
from mpt.checkpoint.locating import find_saved_role
from mpt.config.data import weighted_prefixes
from mpt.config.supervised import PretrainConfig, SFTConfig
from mpt.data.corpus import Corpus, SequenceFormat
from mpt.data.example_formats import SFTFormat
from mpt.data.hub_files import read_json
from mpt.data.indexed import stored_tokenizer
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError, require
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, scored_rows
from mpt.parallel.layout import Layout
from mpt.training.data_sets import DataSets
from mpt.training.supervised.base import BatchSource, EvalRows, Rows, SupervisedTrainer
from mpt.training.supervised.by_source import source_numbers, sums_by_source
from mpt_kernels.head import linear_token_loss

Config = TypeVar("Config", SFTConfig, PretrainConfig)
# For a family whose config has no coefficient. It is transformers' default for those that have one.
USUAL_BALANCING_COEF = 0.001


class LanguageTrainer(SupervisedTrainer[Config]):
    reported = ("loss", "entropy")

    def objective(
        self, model: GPTModel, microbatch: Microbatch, hidden: Tensor, count: int, sources: Sequence[str] = ()
    ) -> LossResult:
        head = scored_rows(model, microbatch, hidden), model.head_weight, microbatch.targets
        loss, logprobs, entropy = linear_token_loss(*head, lambda chunk, *_: -chunk.sum() / count, **model.head_options)
        metrics = {"entropy": entropy.sum() / count}
        if sources:
            samples = microbatch.samples
            numbers = source_numbers(samples, sources).repeat([int(sample.loss_mask.sum()) for sample in samples])
            metrics |= sums_by_source(-logprobs, microbatch.own_scored(numbers), sources, count)
        return loss, metrics

    def _load_actor(self, job: str) -> None:
        self.balancing_coef = self._choose_balancing_coef()
        self._load_roles()
        self._announce(job)
        asked, rate = self.loader.origin.config, self.config.train.hidden_dropout
        self.dropout = asked.hidden_dropout if rate is None else rate
        # Fine-tuning without any dropout is the usual choice, and needs no notice.
        if asked.attention_dropout and (rate != 0 or isinstance(self.config, PretrainConfig)):
            self.console.say(
                f"The model's config asks for attention dropout {asked.attention_dropout}; none is applied"
            )

    def _choose_balancing_coef(self) -> float:
        origin = self.loader.origin
        coef = self.config.train.load_balancing_coef
        if not origin.config.moe_specs:
            require(not coef, f"train.load_balancing_coef={coef} has no effect on a model without experts.")
            return 0.0
        if coef is None:
            return getattr(origin.text_config, "router_aux_loss_coef", USUAL_BALANCING_COEF)
        return coef


class SFTTrainer(LanguageTrainer[SFTConfig]):
    """`examples` and `eval_examples` take the place of `data.train` and `data.eval`: strings, chats or dict rows."""

    def __init__(
        self, config: SFTConfig, *, examples: Rows = None, eval_examples: EvalRows = None, layout: Layout | None = None
    ) -> None:
        super().__init__(config, layout)
        data, context = self.config.data, self.loader.origin.config.max_positions
        self._read_examples(lambda renderer: SFTFormat(renderer, data, context), examples, eval_examples)
        self._load_actor("SFT")


class PretrainTrainer(LanguageTrainer[PretrainConfig]):
    unit = "sequences"

    def __init__(self, config: PretrainConfig, *, layout: Layout | None = None) -> None:
        needs_train = self.trains or config.data.split
        advice = "Set data.train to a folder from mpt preprocess, or to a .bin/.idx prefix."
        require(config.data.train or not needs_train, advice)
        tokenizers = _data_tokenizers(config)
        if config.model.random_init and config.model.path and tokenizers:
            # The loader finds a model's tokenizer beside its config, and reads no more of a model without weights.
            with tempfile.TemporaryDirectory() as folder:
                _write_new_model(config.model.path, next(iter(tokenizers.values())), Path(folder))
                super().__init__(replace(config, model=replace(config.model, path=folder)), layout)
            self.config.model.path = str(config.model.path)
        else:
            super().__init__(config, layout)
        for path, tokenizer in tokenizers.items():
            require(
                tokenizer.hf.get_vocab().items() <= self.loader.tokenizer.hf.get_vocab().items(),
                f"The tokenizer in {path} is not the model's. Preprocess all the text with one: tokenizer.path=MODEL.",
            )
        self.data = DataSets(self.loader, self.console, lambda _: self._read_corpora())
        self._load_actor("Pretraining")

    def _read_corpora(self) -> dict[str, BatchSource]:
        data, model, eod = self.config.data, self.loader.origin.config, self.loader.tokenizer.eos_id
        form = SequenceFormat(data, data.sequence_length or model.max_positions, eod, model.vocab_size)
        require(form.length <= model.max_positions, f"data.sequence_length is over the model's {model.max_positions}.")
        needs_eod = data.reset_position_ids or data.reset_attention_mask or data.eod_mask_loss
        require(
            eod is not None or not needs_eod, "The data.reset_* and eod_mask_loss keys need a tokenizer with an EOS."
        )
        require(
            data.reset_attention_mask or not (data.reset_position_ids and (model.alibi or any(model.windows))),
            "With ALiBi or a window, data.reset_position_ids needs data.reset_attention_mask too.",
        )
        edges = data.split_edges()
        parts = {key: (source, [0.0, 1.0]) for key, source in data.sources().items()}
        for index, key in enumerate(("data.train", "data.eval", "data.test")):
            if data.train and edges[index] < edges[index + 1]:
                parts[key] = data.train, edges[index : index + 2]
        return {
            key: Corpus(weighted_prefixes(source, key), part, form, self._seed_of(key))
            for key, (source, part) in parts.items()
        }

    def _seed_of(self, key: str) -> int | None:
        # A capped evaluation should draw on the whole set, not on its first documents.
        return super()._seed_of(key) if key == "data.train" else 0


def _data_tokenizers(config: PretrainConfig) -> dict[str, Tokenizer]:
    names = [name for key, source in config.data.sources().items() for name, _ in weighted_prefixes(source, key)]
    paths = dict.fromkeys(filter(None, [config.data.tokenizer, *map(stored_tokenizer, names)]))
    # The datasets of a large blend each hold a copy of one tokenizer, which is kept only once.
    distinct: dict[frozenset[tuple[str, int]], tuple[str, Tokenizer]] = {}
    for path in paths:
        tokenizer = Tokenizer.load(path)
        distinct.setdefault(frozenset(tokenizer.hf.get_vocab().items()), (path, tokenizer))
    return dict(distinct.values())


def _write_new_model(path: str, tokenizer: Tokenizer, folder: Path) -> None:
    """The architecture at `path`, which may be the config file itself, fitted to the data's tokenizer."""
    saved = find_saved_role(path)
    file = saved.folder / saved.role / "config.json" if saved else Path(path)
    fields = read_json(str(file.parent), file.name) if file.is_file() else read_json(str(path), "config.json")
    fields["vocab_size"] = max(fields.get("vocab_size") or 0, tokenizer.vocab_size)
    fields |= {name: getattr(tokenizer.hf, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    tokenizer.save(folder)
    (folder / "config.json").write_text(json.dumps(fields))
    # For some model types, transformers overrules the tokenizer's own class. Later jobs would get other tokens.
    with contextlib.suppress(UsageError):
        hf = Tokenizer.load(folder).hf
        if type(hf) is type(tokenizer.hf) or type(hf).__name__ == "TokenizersBackend":
            return
    raise UsageError(
        f"Beside model_type={fields.get('model_type')}, transformers would not load the data's tokenizer as a "
        f"{type(tokenizer.hf).__name__}. Use that family's tokenizer, or another model_type, such as llama."
    )
