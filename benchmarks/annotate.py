"""Rollouts a second on SmolLM2-135M: our sampler beside transformers' `generate`, in the same run.

Both draw 16 rollouts of 64 tokens from each of 4 real prefixes of 256 tokens, at temperature 1.
"""

import argparse
import copy
import dataclasses
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import torch
import transformers

from stepwiser_jax.data.solutions import read_items
from stepwiser_jax.method.chunks import tag
from stepwiser_jax.method.prompts import Prompts, policy_prompt
from stepwiser_jax.model import huggingface
from stepwiser_jax.model.model import Model, compute_dtype
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.sampling.requests import Request, Sampling
from stepwiser_jax.sampling.sampler import Sampler, SamplerConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIXES, PREFIX_TOKENS, ROLLOUTS, NEW_TOKENS = 4, 256, 16, 64

Engine = Callable[[int], int]
"""Draws all the rollouts, prefill included, at a given length. Returns the number of tokens drawn."""


def real_prefixes(model: Model, data: Path) -> list[list[int]]:
    """The starts of the first ProcessBench GSM8K solutions that are long enough."""
    solutions = (
        model.tokenizer.prompt(policy_prompt(Prompts().policy, item.problem))
        + model.tokenizer.encode(tag(item.steps))
        for item in read_items(str(data / "processbench" / "gsm8k.json"))
    )
    return [tokens[:PREFIX_TOKENS] for tokens in solutions if len(tokens) > PREFIX_TOKENS][:PREFIXES]


def ours(model: Model, mesh: jax.sharding.Mesh, prefixes: list[list[int]], dtype: str) -> Engine:
    endless = copy.copy(model.tokenizer)
    endless.stop_ids = frozenset()
    sampler = Sampler(dataclasses.replace(model, tokenizer=endless), mesh, SamplerConfig(), dtype)

    def draw(length: int) -> int:
        sampler.forget()
        requests = [
            Request((i, j), prefix, length) for i, prefix in enumerate(prefixes) for j in range(ROLLOUTS)
        ]
        return sum(len(rollout.tokens) for rollout in sampler.stream(requests, Sampling()))

    return draw


def theirs(folder: Path, prefixes: list[list[int]], dtype: str, device: str) -> Engine:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    model.generation_config.eos_token_id = None
    tokens = torch.tensor(prefixes, device=device)

    def draw(length: int) -> int:
        drawn = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            do_sample=True,
            top_k=0,
            num_return_sequences=ROLLOUTS,
            max_new_tokens=length,
        )
        return drawn[:, PREFIX_TOKENS:].cpu().numel()

    return draw


def seconds(engine: Engine, length: int) -> float:
    start = time.perf_counter()
    if engine(length) != PREFIXES * ROLLOUTS * length:
        raise RuntimeError("an engine stopped early, so the comparison would be unequal")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--precision", choices=["auto", "float32", "bfloat16"], default="auto", help="for both"
    )
    parser.add_argument("--runs", type=int, default=3, help="of each engine, in turn")
    parser.add_argument("--json", action="store_true", help="end with a line of JSON")
    options = parser.parse_args()
    if not os.environ.get("STEPWISER_DATA"):
        print(
            "skipped: STEPWISER_DATA must name a folder that holds processbench/gsm8k.json", file=sys.stderr
        )
        return

    folder, mesh = huggingface.fetch(MODEL), make_mesh(MeshConfig(), jax.devices()[:1])
    model, dtype = huggingface.load(folder, mesh), compute_dtype(options.precision, mesh)
    prefixes = real_prefixes(model, Path(os.environ["STEPWISER_DATA"]))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engines = {
        "stepwiser": ours(model, mesh, prefixes, dtype),
        "transformers": theirs(folder, prefixes, dtype, device),
    }
    print(
        f"{dtype}; stepwiser on {jax.devices()[0].platform}, transformers on {device}; {os.cpu_count()} cores"
    )

    compile_seconds = seconds(engines["stepwiser"], 1) - seconds(engines["stepwiser"], 1)
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(options.runs):
        for name, engine in engines.items():
            rates[name].append(PREFIXES * ROLLOUTS * NEW_TOKENS / seconds(engine, NEW_TOKENS))
            print(f"{name:<14}{rates[name][-1]:8.1f} tokens/s", flush=True)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ratio = medians["stepwiser"] / medians["transformers"]
    print(f"medians: {ratio:.2f} times transformers, after {compile_seconds:.0f} s of compiling")
    if options.json:
        figures = {"ratio": {"transformers": ratio}, "tokens_per_second": medians}
        print(json.dumps({**figures, "precision": dtype, "compile_seconds": compile_seconds}))


if __name__ == "__main__":
    main()
