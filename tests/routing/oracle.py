"""transformers' Qwen3-MoE in fp64, one sequence at a time, with routers that can be overruled."""

from typing import NamedTuple

import numpy as np
import torch
import transformers

LAYERS, EXPERTS, TOP_K = 3, 8, 2


class Pass(NamedTuple):
    logits: torch.Tensor
    router_logits: torch.Tensor
    """`[rows, routed layers, experts]`"""

    @property
    def own_routes(self):
        return self.router_logits.topk(TOP_K).indices.numpy()


class ForcedModel:
    def __init__(self, path):
        self.hf = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float64)
        self.hf.set_experts_implementation("eager")
        gates = [layer.mlp.gate for layer in self.hf.model.layers if hasattr(layer.mlp, "experts")]
        for gate in gates:
            gate.register_forward_hook(self._overrule)

    def __call__(self, ids, routes=None):
        """Row i goes through the experts `routes[i]`, or through its own where those are -1."""
        self._routes, self._router_logits = routes, []
        logits = self.hf(torch.tensor([list(ids)])).logits[0]
        return Pass(logits, torch.stack(self._router_logits, 1))

    def gradients(self, loss):
        self.hf.zero_grad()
        loss.backward()
        return {name: each.grad for name, each in self.hf.named_parameters()}

    def _overrule(self, gate, _, output):
        logits, _, indices = output
        if self._routes is not None:
            forced = torch.tensor(self._routes[:, len(self._router_logits)]).long()
            indices = torch.where(forced < 0, indices, forced)
        self._router_logits.append(logits)
        return logits, logits.gather(1, indices).softmax(1), indices


class Chain(NamedTuple):
    """A path from a root of a sample to a leaf. The arrays have an entry for each token that is predicted."""

    inputs: np.ndarray
    targets: np.ndarray
    routes: np.ndarray
    is_new: np.ndarray
    """No earlier chain of the sample has the token."""
    is_trained: np.ndarray


def chains(sample):
    prompt_length = len(sample.prompt_ids)
    ids = np.concatenate((sample.prompt_ids, sample.completion_ids)).astype(int)
    parents = np.arange(len(ids)) - 1
    if sample.parents is not None:
        parents[prompt_length:] = sample.parents
    routes = np.full((len(ids), LAYERS, TOP_K), -1)
    if sample.routes is not None:
        routes[prompt_length:] = sample.routes
    if sample.prompt_routes is not None:
        routes[1:prompt_length] = sample.prompt_routes
    is_trained = np.concatenate((np.zeros(prompt_length, bool), sample.loss_mask))
    is_new = np.ones(len(ids), bool)
    for leaf in np.setdiff1d(np.arange(len(ids)), parents):
        path = [leaf]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        if predicted := path[1:]:
            yield Chain(ids[path[:-1]], ids[predicted], routes[predicted], is_new[predicted], is_trained[predicted])
            is_new[predicted] = False


def random_routes(rng, rows):
    return rng.random((rows, LAYERS, EXPERTS)).argsort()[..., :TOP_K].astype(np.int8)


@torch.no_grad()
def assert_routed_by(model, samples):
    """Every row has the model's own routes. Only the last layer of a row that is not trained may have none."""
    for sample in samples:
        for chain in chains(sample):
            is_needed = np.ones(chain.routes.shape[:2], bool)
            is_needed[:, -1] = chain.is_trained | (chain.routes[:, -1, 0] >= 0)
            # Nothing has read what an episode appended after its last turn.
            is_needed[np.flatnonzero(chain.is_trained)[-1] + 1 :] = False
            np.testing.assert_array_equal(chain.routes[is_needed], model(chain.inputs).own_routes[is_needed])
