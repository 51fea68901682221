# The study's second task, with the demo's settings for all but the warm start.
extends: demo
run_dir: runs/swaps

model:
  scratch: {vocabulary: 400}

task:
  chains: null
  custom: study/swaps.py:Swaps

prompts:
  judge: "{{ problem }}?{% for text in previous %}<chunk>{{ text }}</chunk>{% endfor %}<chunk>{{ chunk }}</chunk>"

judge: {max_tokens: 24}

annotate: {max_tokens: 96}

train_judge: {max_prompt_tokens: 88}

search: {max_tokens: 96}
