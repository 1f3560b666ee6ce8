source: openai-community/gpt2
pins:
  openai-community/gpt2: 607a30d783dfa663caf39e06633721c8d4cfcd7e
