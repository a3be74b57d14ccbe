"""A workload's generation on mini-sglang, with dummy weights and FlashInfer's attention. It needs a GPU."""

import time
from typing import Any

import transformers

from tools.benchmarks.step.workloads import Workload


def run(
    work: Workload, path: str, rows: list[dict[str, Any]], steps: int, seed: int, settings: list[str]
) -> dict[str, Any]:
    from minisgl.core import SamplingParams
    from minisgl.llm import LLM

    batch = work.prompts * work.samples
    engine = LLM(
        path,
        attention_backend="fi",
        use_dummy_weight=True,
        max_running_req=batch,
        cuda_graph_max_bs=batch,
        page_size=work.peer_page_size,
        max_seq_len_override=work.prompt_tokens[1] + work.new_tokens,
    )
    all_ids = transformers.AutoTokenizer.from_pretrained(path)([row["prompt"] for row in rows])["input_ids"]
    marks, tokens = [time.time()], []
    for step in range(steps):
        prompts = [ids for ids in all_ids[step * work.prompts :][: work.prompts] for _ in range(work.samples)]
        lengths = [work.forced_length(ids, place % work.samples) for place, ids in enumerate(prompts)]
        sampling = [SamplingParams(temperature=1.0, ignore_eos=True, max_tokens=length) for length in lengths]
        answers = engine.generate(prompts, sampling)
        marks.append(time.time())
        tokens.append(sum(len(answer["token_ids"]) for answer in answers))
    return {"marks": marks, "tokens": tokens}
