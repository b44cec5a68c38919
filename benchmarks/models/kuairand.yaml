# KuaiRand (Kuaishou, CC BY-SA 4.0). Default settings, but for stopping sooner.
config: kuairand/pipeline.yaml
training: {epochs: 1}
entries:
  unicon: {training: {model: unicon}}
  unidot: {training: {model: unidot, options: {heads: {delay_weight: 0.01}}}}
