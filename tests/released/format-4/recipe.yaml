extends: delayed
amax_history_len: 4
layers:
  "*.down": rowwise
