"""What the fork server imports once, so that the ranks that it forks need not each spend seconds on it."""

import atexit
import gc
import importlib

MODULES = [
    "pytest",
    "torch.distributed.run",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "trl.chat_template_utils",
    "mpt.cli.main",
    "mpt.generation.api",
    "mpt.parallel.one_f_one_b",
    "mpt.training.rl.trainer",
    "mpt.training.supervised.language",
    "mpt.training.supervised.preferences",
    "tests.tiny",
]

for name in MODULES:
    importlib.import_module(name)
# A rank's garbage collector would otherwise visit all these objects, and so copy the pages that hold them.
gc.freeze()
atexit.register(gc.unfreeze)
