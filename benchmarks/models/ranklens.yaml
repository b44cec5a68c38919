# RankLens (Metarank Labs, CC BY-SA 4.0). Default settings, but for stopping sooner.
config: ranklens/pipeline.yaml
training: {patience: 1}
entries:
  unicon: {training: {model: unicon}}
  unidot: {training: {model: unidot, options: {heads: {delay_weight: 0.01}}}}
