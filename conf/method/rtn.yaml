name: rtn
rotate: false
