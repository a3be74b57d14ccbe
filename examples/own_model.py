"""The tensor-parallel layers and the kernels in a model of your own, on any number of ranks that divides 4.

python examples/own_model.py
torchrun --nproc-per-node 2 examples/own_model.py
"""

import os

import torch

import mpt_kernels
from mpt.parallel import (
    ColumnParallelLinear,
    Layout,
    ParallelConfig,
    RandomWeights,
    RowParallelLinear,
    VocabParallelEmbedding,
    fill_weights,
)

VOCAB, HIDDEN, HEAD = 1000, 128, 32


class OneLayer(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.group = layout.tp.group
        self.embedding = VocabParallelEmbedding(VOCAB, HIDDEN, layout)
        self.query, self.key, self.value = (ColumnParallelLinear(HIDDEN, HIDDEN, layout) for _ in range(3))
        self.out = RowParallelLinear(HIDDEN, HIDDEN, layout)
        fill_weights(self, layout, RandomWeights(seed=0))

    def forward(self, ids, plan, targets):
        x = self.embedding(ids)
        q, k, v = (layer(x).unflatten(1, (-1, HEAD)) for layer in (self.query, self.key, self.value))
        x = x + self.out(mpt_kernels.packed_attention(q, k, v, plan).flatten(1))
        logprobs, _ = mpt_kernels.linear_logprobs(x, self.embedding.weight, targets, vocab_size=VOCAB, group=self.group)
        return -logprobs.mean()


layout = Layout.create(ParallelConfig(tp=int(os.environ.get("WORLD_SIZE", 1))))
model = OneLayer(layout)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
ids = torch.arange(60, device=layout.device)
plan = mpt_kernels.AttentionPlan.from_lengths([10, 20, 30], layout.device)  # Three documents, with no padding.
for step in range(1, 21):
    optimizer.zero_grad()
    (loss := model(ids, plan, ids + 1)).backward()
    optimizer.step()
    if layout.world.is_first and step % 5 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
