# UniCon, changed in one way. These join the models on simulated logs, which have unshown candidates.
entries:
  no-organization: {training: {options: {structure: no_organization}}}
  no-target-unit: {training: {options: {structure: no_target_unit}}}
  no-intra: {training: {options: {structure: no_intra}}}
  flat: {training: {options: {structure: flat}}}
  no-exposure-loss: {training: {options: {heads: {exposure_weight: 0}}}}
  no-position-loss: {training: {options: {heads: {position_weight: 0}}}}
  no-auxiliary-loss: {training: {options: {heads: {exposure_weight: 0, position_weight: 0}}}}
  no-compression: {training: {options: {keep_ratio: 1}}}
  keep-newest: {training: {options: {keep_by: recency}}}
