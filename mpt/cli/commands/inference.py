"""`mpt generate` and `mpt serve`."""

import sys
from typing import TYPE_CHECKING

import typer

from mpt.cli.keyed import add_keyed_command
from mpt.config.data import DataConfig
from mpt.config.generation import sampling_settings
from mpt.config.inference import GenerateConfig, InferenceConfig, ServeConfig
from mpt.errors import printable, require

if TYPE_CHECKING:
    from mpt.data.prompt_encoder import PromptEncoder
    from mpt.models.roles import Actor


def generate(config: GenerateConfig) -> None:
    """Continue a prompt, printing the text as it comes."""
    from mpt.generation.api import stream

    actor, encoder = _load(config)
    turns = {"system": config.system, "user": config.prompt}
    chat = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    pieces = stream(
        actor,
        chat if config.chat or config.system is not None else str(config.prompt),
        seed=config.train.seed,
        tokenizer=encoder.tokenizer,
        data=encoder.config,
        engine=config.rollout,
        **sampling_settings(config.rollout),
    )
    prints = actor.model.layout.world.is_first
    for piece in pieces:
        if prints:
            print(printable(piece, sys.maxsize), end="", flush=True)
    if prints:
        print()


def serve(config: ServeConfig) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from mpt.generation.engine import Engine
    from mpt.generation.server import serving

    actor, encoder = _load(config)
    engine = Engine(actor.model, encoder.tokenizer, config.rollout)
    serving.serve(engine, encoder, str(config.model.path), config.server)


def _load(config: InferenceConfig) -> tuple["Actor", "PromptEncoder"]:
    from mpt.checkpoint.model_source import open_model
    from mpt.data.prompt_encoder import PromptEncoder
    from mpt.data.tokenizer import Tokenizer
    from mpt.models.dtypes import DTYPES
    from mpt.models.roles import Actor
    from mpt.parallel.layout import Layout
    from mpt.runtime.devices import choose_kernels, choose_precision, keep_freed_memory

    keep_freed_memory()
    layout = Layout.create(config.parallel)
    require(
        layout.dp.size == 1,
        f"There are {layout.world.size} processes, but parallel.tp x parallel.pp is {layout.replica.size}. "
        "This command runs one copy of the model: make them equal, and start it again for each further copy.",
    )
    kernels = choose_kernels(config.kernels, layout.device)
    origin = open_model(str(config.model.path), layout.world)
    precision = choose_precision(config.train.precision, layout.device)
    encoder = PromptEncoder(Tokenizer.load(origin.tokenizer_path), DataConfig(**vars(config.data)))
    origin = origin.fitted_to(encoder.tokenizer)
    actor = Actor.from_pretrained(origin, layout, dtype=DTYPES[precision], kernels=kernels)
    if layout.world.is_first:
        name = origin.checkpoint or config.model.path
        print(f"{name}: {layout}, {precision}, {kernels} kernels", file=sys.stderr, flush=True)
    return actor, encoder


def add_to(app: typer.Typer) -> None:
    add_keyed_command(app, "generate", GenerateConfig, generate)
    add_keyed_command(app, "serve", ServeConfig, serve)
