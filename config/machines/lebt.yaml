# The low-energy line of ATLAS at Argonne: U-238 34+ at 30.5 keV/u. See docs/explanations/lebt-physics.md.
# The PV names, and the ranges of the buncher and the entrance beam, are specific to beamtwin.
name: lebt
prefix: "TWIN:"
model: lebt
tracker: lebt

inputs:
  q1:
    units: kV
    range: [0, 8]
    default: 7.0
    setpoint: LEBT:Q1:SP
    readback: LEBT:Q1:RB
    tune: {limits: [0, 8], max_step: 2, ramp_rate: 1}
  q2:
    units: kV
    range: [-8, 0]
    default: -7.3
    setpoint: LEBT:Q2:SP
    readback: LEBT:Q2:RB
    tune: {limits: [-8, 0], max_step: 2, ramp_rate: 1}
  q3:
    units: kV
    range: [0, 8]
    default: 6.4
    setpoint: LEBT:Q3:SP
    readback: LEBT:Q3:RB
    tune: {limits: [0, 8], max_step: 2, ramp_rate: 1}
  q4:
    units: kV
    range: [-8, 0]
    default: -5.7
    setpoint: LEBT:Q4:SP
    readback: LEBT:Q4:RB
    tune: {limits: [-8, 0], max_step: 2, ramp_rate: 1}
  q5:
    units: kV
    range: [0, 8]
    default: 6.1
    setpoint: LEBT:Q5:SP
    readback: LEBT:Q5:RB
    tune: {limits: [0, 8], max_step: 2, ramp_rate: 1}
  q6:
    units: kV
    range: [-8, 0]
    default: -6.6
    setpoint: LEBT:Q6:SP
    readback: LEBT:Q6:RB
    tune: {limits: [-8, 0], max_step: 2, ramp_rate: 1}
  buncher:
    description: buncher amplitude
    units: kV
    range: [0, 8]
    default: 5.27467
    setpoint: LEBT:BUNCHER:SP
    readback: LEBT:BUNCHER:RB
  # The entrance beam has no PVs: it is held at its defaults, and can be varied in a what-if.
  alpha_x: {range: [0, 2], default: 1}
  alpha_y: {range: [0, 2], default: 1}
  beta_x: {units: m, range: [0.5, 1.5], default: 1}
  beta_y: {units: m, range: [0.5, 1.5], default: 1}
  emit_x: {units: mm*mrad, range: [0.1, 0.3], default: 0.2}
  emit_y: {units: mm*mrad, range: [0.1, 0.3], default: 0.2}

outputs:
  transmission: {units: "%", measured: "LEBT:TRANSMISSION", position: 6.18}
  transmission_q2: {units: "%", measured: "LEBT:Q2:TRANSMISSION", position: 1.48}
  transmission_q4: {units: "%", measured: "LEBT:Q4:TRANSMISSION", position: 2.72}
  transmission_q6: {units: "%", measured: "LEBT:Q6:TRANSMISSION", position: 4.24}
  size_x: {units: mm, measured: "LEBT:SIZE_X"}
  size_y: {units: mm, measured: "LEBT:SIZE_Y"}

objectives: {transmission: maximize}

safety:
  operators: [{host: 127.0.0.1}]
  permits: {"LEBT:PERMIT": 1}
  runs: {max_moves: 30, reach: 4}
