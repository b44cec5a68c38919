# Every model's `tiny` size, with default training and the same auxiliary losses and position input.
entries:
  unicon: {}
  lightgbm: {training: {model: lightgbm}}
  base: {training: {model: base}}
  rankmixer: {training: {model: rankmixer}}
  rankmixer-dsin-cim: {training: {model: rankmixer, options: {dsin: true, cim: true}}}
  onetrans: {training: {model: onetrans}}
  onetrans-cim: {training: {model: onetrans, options: {cim: true}}}
  hyformer: {training: {model: hyformer}}
  hyformer-dsin-cim: {training: {model: hyformer, options: {dsin: true, cim: true}}}
  # A baseline's history holds only the items that got an action. This one also reads the others.
  hyformer-dsin-cim-shown:
    training:
      model: hyformer
      options: {dsin: true, cim: true, sequences: {events: shown, length: 128, domain_length: 64}}
  hstu: {training: {model: hstu}}
  hubmixer: {training: {model: hubmixer}}
  sif: {training: {model: sif}}
  tmallgs: {training: {model: tmallgs}}
  unidot: {training: {model: unidot}}
