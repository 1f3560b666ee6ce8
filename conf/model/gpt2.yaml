source: openai-community/gpt2
revision: null
pins:  # the commit to use when `revision` is null; by source, so that no other model inherits it
  openai-community/gpt2: 607a30d783dfa663caf39e06633721c8d4cfcd7e
trust_remote_code: false
