# UniCon on the simulated shop, along one setting at a time.
entries:
  unicon: {}
  keep-0.2: {training: {options: {keep_ratio: 0.2}}}
  keep-1.0: {training: {options: {keep_ratio: 1}}}
  # Each candidate part repeats the history, so batches grow to keep about as many steps.
  shard-5: {config: shard-5.yaml, training: {max_tokens: 14000}}
  shard-10: {config: shard-10.yaml, training: {max_tokens: 7400}}
  width-16: {training: {options: {width: 16, expert_size: 16}}}
  width-64: {training: {options: {width: 64, expert_size: 64}}}
  days-1: {from: 2026-03-05}
  days-3: {from: 2026-03-03}
  lost-20: {config: ../lost-20/pipeline.yaml}
  lost-40: {config: ../lost-40/pipeline.yaml}
