source: HuggingFaceTB/SmolLM2-135M
revision: null
pins:  # the commit to use when `revision` is null; by source, so that no other model inherits it
  HuggingFaceTB/SmolLM2-135M: 93efa2f097d58c2a74874c7e644dbc9b0cee75a2
trust_remote_code: false
