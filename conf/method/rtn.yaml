name: rtn
