# Simulated logs with pools of 20 candidates. Every entry but the first five is UniCon, changed in
# one way.
config: shop/pipeline.yaml
training: # AdamW, as in the UniCon paper
  {epochs: 2, optimizer: adamw, learning_rate: 0.002, embedding_epsilon: 0.001}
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
