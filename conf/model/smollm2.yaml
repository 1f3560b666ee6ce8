source: HuggingFaceTB/SmolLM2-135M
pins:
  HuggingFaceTB/SmolLM2-135M: 93efa2f097d58c2a74874c7e644dbc9b0cee75a2
