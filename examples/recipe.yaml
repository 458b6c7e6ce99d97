tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
out: ../build/recipe

held_out:
  quiz:
    inputs: quiz.jsonl

sources:
  chats:
    inputs: chats.jsonl
    views:
      - dedup
      - decontaminate: {against: quiz, n: 8}
  short:
    inputs: chats.jsonl
    prepare: {where: filters.py:is_one_turn, system: Be brief.}
    views: [decontaminate]

views:
  - pack: {length: 256}

by: tokens
phases:
  - {size: 16, weights: {chats: 0.75, short: 0.25}}
  - {size: 4, weights: {short: 1}}
