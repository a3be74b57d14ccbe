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
    """Continue a prompt, printing the text as it comes, or complete every row of a file."""
    if config.data.input is None:
        _continue_prompt(config)
        return
    from mpt.inference.batch_output import BatchOutput

    # This needs no torch, so a wrong output is refused at once.
    BatchOutput(str(config.output)).check()
    from mpt.inference.batch import generate_file

    generate_file(config)


def _continue_prompt(config: GenerateConfig) -> None:
    from mpt.generation.api import stream

    actor, encoder = _load(config)
    turns = {"system": config.system_message, "user": config.prompt}
    chat = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    pieces = stream(
        actor,
        chat if config.makes_chats else str(config.prompt),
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
    from mpt.data.prompt_encoder import PromptEncoder
    from mpt.inference.loading import InferenceLoader
    from mpt.parallel.layout import Layout

    layout = Layout.create(config.parallel)
    require(
        layout.dp.size == 1,
        f"There are {layout.world.size} processes, but parallel.tp x parallel.pp is {layout.replica.size}. "
        "This command runs one copy of the model: make them equal, and start it again for each further copy.",
    )
    loader = InferenceLoader(config, layout)
    data = DataConfig(chat_template=config.data.chat_template, chat_template_kwargs=config.data.chat_template_kwargs)
    encoder = PromptEncoder(loader.tokenizer, data)
    return loader.load(), encoder


def add_to(app: typer.Typer) -> None:
    add_keyed_command(app, "generate", GenerateConfig, generate)
    add_keyed_command(app, "serve", ServeConfig, serve)
