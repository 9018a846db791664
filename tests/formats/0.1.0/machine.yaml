name: toy
inputs:
  a:
    units: A
    range:
    - -1
    - 1
    setpoint: TOY:A:SP
    readback: TOY:A:RB
    tune:
      limits:
      - -0.9
      - 0.9
      max_step: 0.5
      ramp_rate: 2
      timeout: 0.5
  b:
    range:
    - 0
    - 10
    setpoint: TOY:B:SP
    readback: TOY:B:RB
    tune:
      limits:
      - 0
      - 9
      max_step: 2
      ramp_rate: 8
      timeout: 0.5
    column:
      name: field
      scale: 2
      offset: -1
  source:
    units: mA
    range:
    - 8
    - 12
    readback: TOY:SOURCE
outputs:
  spot:
    units: mm
    measured:
      pv: TOY:SPOT
      scale: 1.1
  halo: {}
  loss:
    measured: TOY:LOSS
    model: false
objectives:
  spot: minimize
constraints:
  loss:
    max: 1
safety:
  operators:
  - host: 127.0.0.1
  permits:
    TOY:PERMIT: 1
  settle: 0.05
  runs:
    reach: 3
metrics:
  port: 0
model: models/plain
context: TOY:SPECIES
