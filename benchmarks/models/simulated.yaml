# Simulated logs with pools of 20 candidates. Every entry but the first five is UniCon, changed in
# one way.
config: shop/pipeline.yaml
seeds: [0] # Add more for intervals; finished runs are kept.
training: {epochs: 2}
entries:
  unicon: {}
  unidot: {training: {model: unidot}}
  base: {training: {model: base}}
  rankmixer: {training: {model: rankmixer}}
  onetrans: {training: {model: onetrans}}

  no-organization: {training: {options: {structure: no_organization}}}
  no-target-unit: {training: {options: {structure: no_target_unit}}}
  no-intra: {training: {options: {structure: no_intra}}}
  flat: {training: {options: {structure: flat}}}
  no-exposure-loss: {training: {options: {heads: {exposure_weight: 0}}}}
  no-position-loss: {training: {options: {heads: {position_weight: 0}}}}
  no-auxiliary-loss: {training: {options: {heads: {exposure_weight: 0, position_weight: 0}}}}
  keep-newest: {training: {options: {keep_by: recency}}}
  keep-random: {training: {options: {keep_by: random}}}

  keep-0.2: {training: {options: {keep_ratio: 0.2}}}
  keep-1.0: {training: {options: {keep_ratio: 1}}}
  # Each candidate shard repeats the history, so batches grow to keep about as many steps.
  shard-5: {config: shop/shard-5.yaml, training: {max_tokens: 14000}}
  shard-10: {config: shop/shard-10.yaml, training: {max_tokens: 7400}}
  width-16: {training: {options: {width: 16, expert_size: 16}}}
  width-64: {training: {options: {width: 64, expert_size: 64}}}
  days-1: {from: 2026-03-05}
  days-3: {from: 2026-03-03}
  lost-20: {config: lost-20/pipeline.yaml}
  lost-40: {config: lost-40/pipeline.yaml}
