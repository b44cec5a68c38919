# KuaiRand (Kuaishou, CC BY-SA 4.0). Each model has its default settings.
config: kuairand/pipeline.yaml
entries:
  unicon: {training: {model: unicon}}
  unidot: {training: {model: unidot, options: {heads: {delay_weight: 0.01}}}}
  base: {training: {model: base}}
