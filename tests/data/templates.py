"""The published chat templates that TRL ships, each with a small tokenizer that has its special tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from mpt.config.data import ExampleConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.example_formats import SFTFormat
from mpt.data.examples import ExampleSet, tokenise_examples
from mpt.data.table import Table
from mpt.data.tokenizer import Tokenizer
from mpt.data.tree import paths

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPECIAL = re.compile(
    rf"<\|[\w/\"]+\|?>|<\w+\|>|<{BAR}[^{BAR}<>]+{BAR}>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{{4,}}\]|</?assistant>|<sop>"
)
# As in Qwen's tokenizers, these are tokens, but not special ones.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


@functools.cache
def _trained_backend():
    """Byte-level BPE with GPT-2's splitting, in which line breaks merge with each other and spaces with words."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    texts = ["system user assistant model the tool a function. Name: value\n\n", "a\n\n\n", "b  "] * 4
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def hf_tokenizer(name):
    source = source_of(name)
    hf = PreTrainedTokenizerFast(
        tokenizer_object=Backend.from_str(_trained_backend()), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    hf.add_tokens([AddedToken(token, special=True) for token in sorted(set(SPECIAL.findall(source)))], True)
    hf.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS if tag in source])
    return hf


@functools.cache
def tokenizer_of(name):
    return Tokenizer(hf_tokenizer(name))


def examples_of(rows, tokenizer, form=SFTFormat, context=100_000, **keys):
    config = ExampleConfig(**keys)
    renderer = ChatRenderer(tokenizer, config.chat_template, config.chat_template_kwargs)
    tables = rows if isinstance(next(iter(rows)), Table) else [Table.from_python("examples", rows, "text")]
    made = form(renderer, config, context)
    return ExampleSet(tokenise_examples(tables, made), made, None)


def shown(examples):
    """The texts of the samples' paths, with braces around what is trained."""
    decode, texts = examples.form.tokenizer.ids_to_text, []
    for sample in (path for tree in examples.batch(range(len(examples))) for path in paths(tree)):
        runs = np.split(sample.completion_ids, np.flatnonzero(np.diff(sample.loss_mask, prepend=False)))
        pieces = [f"{{{decode(run)}}}" if index % 2 else decode(run) for index, run in enumerate(runs)]
        texts.append(decode(sample.prompt_ids) + "".join(pieces))
    return texts
