"""Scores a job's solutions with transformers' token classifier, in right-padded batches of like lengths."""

import json
import sys
import time

import torch
import transformers

job = json.load(sys.stdin)
torch.set_num_threads(job["threads"])
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"])
model = transformers.AutoModelForTokenClassification.from_pretrained(job["folder"], dtype=job["dtype"])
model.to(device).eval()


def lay_out(problem: str, steps: list[str]) -> tuple[list[int], list[int]]:
    """As TRL's PRMTrainer does. Gives the ids, and where each step's score is."""
    ids, line_end, *parts = tokenizer([problem, "\n", *steps], add_special_tokens=False)["input_ids"]
    ids, ends = [tokenizer.bos_token_id, *ids], []
    for part in parts:
        ids += part + line_end
        ends.append(len(ids) - 1)
    return ids, ends


@torch.inference_mode()
def score(solutions: list[tuple[str, list[str]]]) -> list[list[float]]:
    laid, scores = [lay_out(*each) for each in solutions], {}
    order = sorted(range(len(laid)), key=lambda at: len(laid[at][0]))
    for start in range(0, len(order), job["batch"]):
        batch = order[start : start + job["batch"]]
        rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(laid[at][0]) for at in batch], batch_first=True)
        # No score can see the padding after it, and with no mask attention takes its fastest path.
        chances = model(rows.to(device), use_cache=False).logits.float().softmax(-1)[..., 1].cpu()
        scores |= {at: row[laid[at][1]].tolist() for at, row in zip(batch, chances, strict=True)}
    return [scores[at] for at in range(len(laid))]


score([("1 + 1?", ["2."])])
start = time.perf_counter(), time.process_time()
scores = score(job["solutions"])
seconds = {"seconds": time.perf_counter() - start[0], "cpu_seconds": time.process_time() - start[1]}
print(json.dumps({**seconds, "scores": scores}))
