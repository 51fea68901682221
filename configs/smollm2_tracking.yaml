# The whole method on SmolLM2-135M, on generated stories of people who swap things. It needs no data, and 2 CPU cores
# are enough. The policy writes the solutions, and its rollouts label them. The teacher is a script.
run_dir: runs/smollm2_tracking

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct

task:
  custom: stepwiser_jax.tasks.tracking:Tracking

prompts:
  policy: "{{ problem }}"
  # A step lists who has what, so the one before it is all that the judge needs of the solution.
  judge: "{{ problem }}\n\n{% if previous %}Before: {{ previous[-1] }}\n{% endif %}Now: {{ chunk }}"

judge: {max_tokens: 64, context: 1024}

sampler: {rows: 96, cache_tokens: 24576}

sft:
  worked_checks: false  # The judge learns to check from critiques alone.
  steps: 120
  batch: 1
  length: 448
  learning_rate: 3e-4
  schedule: cosine
  warmup_updates: 8
  remat: false

annotate:
  problems: 240
  validation_problems: 24
  responses: 4
  solutions: 4
  rollouts: 3
  adaptive: true
  max_tokens: 224
  shard_problems: 48

label:
  rule: abs_q
  stop_at_negative: true

critique:
  worked_checks: true
