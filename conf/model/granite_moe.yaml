source: ibm-granite/granite-3.1-1b-a400m-instruct
pins:
  ibm-granite/granite-3.1-1b-a400m-instruct: 0da7a48b0276d500ce5922fd2b33944091fc6c09
