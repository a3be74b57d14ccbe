"""The model of `mpt generate` and `mpt serve`."""

import sys

from mpt.checkpoint.model_source import open_model
from mpt.config.inference import InferenceConfig
from mpt.data.tokenizer import Tokenizer
from mpt.errors import printable, require
from mpt.models.dtypes import DTYPES
from mpt.models.roles import Actor
from mpt.parallel.layout import Layout
from mpt.runtime.devices import choose_kernels, choose_precision, keep_freed_memory


class InferenceLoader:
    """The constructor reads only configs and the tokenizer, so that mistakes show before any weights load."""

    def __init__(self, config: InferenceConfig, layout: Layout) -> None:
        keep_freed_memory()
        self.config = config
        self.layout = layout
        self.kernels = choose_kernels(config.kernels, layout.device)
        # Nodes can differ in what they support.
        self.precision = layout.world.broadcast_object(choose_precision(config.train.precision, layout.device))
        origin = open_model(str(config.model.path), layout.world)
        self.tokenizer = Tokenizer.load(origin.tokenizer_path)
        self.origin = origin.fitted_to(self.tokenizer)
        self.origin.config.check_split(layout)
        require(
            layout.ep.size == 1 or origin.config.moe_specs,
            f"parallel.ep={layout.ep.size} splits experts, but the model has none. Remove it.",
        )

    def load(self) -> Actor:
        layout = self.layout
        actor = Actor.from_pretrained(self.origin, layout, dtype=DTYPES[self.precision], kernels=self.kernels)
        name = self.origin.checkpoint or self.config.model.path
        self.say(f"{name}: {layout}, {self.precision}, {self.kernels} kernels")
        return actor

    def say(self, text: str) -> None:
        """On stderr, since stdout is for what the model writes."""
        if self.layout.world.is_first:
            print(printable(text), file=sys.stderr, flush=True)
