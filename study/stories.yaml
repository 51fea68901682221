# The study's harder task, with the reference row's settings. run.py has each other row's overrides.
extends: demo
run_dir: runs/stories

model:
  # The context sets RoPE's base. A large one leaves coordinates that barely turn, in which names can be matched.
  scratch: {layers: 3, hidden: 64, mlp: 192, heads: 4, kv_heads: 4, vocabulary: 512, context: 4096}

task:
  chains: null
  custom: study/stories.py:Stories

prompts:
  judge: &asked "{{ problem }}?{% for text in previous %}<chunk>{{ text }}</chunk>{% endfor %}<chunk>{{ chunk }}</chunk>"
  verdict_only: *asked
  discriminative: "{{ problem }}?"

judge: {max_tokens: 24}

sft: {steps: 6000, batch: 6, length: 160, checkpoint_minutes: 1}

annotate: {problems: 256, validation_problems: 64, max_tokens: 160}

label:
  stop_at_negative: false

train_judge: {max_prompt_tokens: 152, length: 192, micro_batch: 3, validate_every: 50, checkpoint_minutes: 1}

evaluate: {items: null}

search: {max_tokens: 160}
