source: ibm-granite/granite-3.1-1b-a400m-instruct
revision: null
pins:  # the commit to use when `revision` is null; by source, so that no other model inherits it
  ibm-granite/granite-3.1-1b-a400m-instruct: 0da7a48b0276d500ce5922fd2b33944091fc6c09
trust_remote_code: false
