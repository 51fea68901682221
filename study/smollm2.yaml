# SmolLM2-135M, labelled by its own rollouts on MAWPS. real_model.py trains both kinds of judge from it.
extends: smollm2_cpu
run_dir: runs/study/smollm2

prompts:
  policy: "{{ problem }}"
  judge: "{{ problem }}\n{% for text in previous %}<chunk>{{ text }}</chunk>\n{% endfor %}<chunk>{{ chunk }}</chunk>\nIs the last chunk right?"

sampler: {rows: 64}

sft: {steps: 128}

annotate: {problems: 640, validation_problems: 370, responses: 6, solutions: 4, rollouts: 4, max_tokens: 80}

label:
  stop_at_negative: false
