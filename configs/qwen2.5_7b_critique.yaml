# The paper's 7B experiment, with a teacher's critiques before GRPO. It has not been run at this size.
# Set both teachers' url to a server that every host can reach.
extends: qwen2.5_7b
run_dir: runs/qwen2.5_7b  # The paper's config shares its policy and rollouts with this one.

critique:
  teacher: {model: meta-llama/Llama-3.1-70B-Instruct, url: "http://localhost:8000/v1", max_tokens: 3096}
  examples: 65536
  learning_rate: 1e-5
  batch: 32
  length: 8192

train_judge: {teach_verdicts: true}
