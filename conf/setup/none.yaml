# @package _global_
# `setup=none` runs from the other files of conf/ alone, as if nothing had been composed.
