# RankLens (Metarank Labs, CC BY-SA 4.0). Each model's defaults, which for UniDot include
# the delay loss that a comparison otherwise turns off.
config: ranklens/pipeline.yaml
entries:
  unicon: {training: {model: unicon}}
  unidot: {training: {model: unidot, options: {heads: {delay_weight: 0.01}}}}
