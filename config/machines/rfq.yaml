# An IsoDAR-like front end: H2+ at 15 keV, through two solenoids and four steerers into a 32.8 MHz RFQ.
# The RFQ is Table 6 of Villarreal et al., arXiv:2210.11451. The rest and the PV names are specific to beamtwin.
# See docs/explanations/rfq-physics.md.
name: rfq
prefix: "TWIN:"
model: rfq
tracker: rfq

inputs:
  solenoid1:
    units: A
    range: [190, 250]
    default: 223
    setpoint: LEBT:SOL1:SP
    readback: LEBT:SOL1:RB
    tune: {limits: [190, 250], max_step: 15, ramp_rate: 8}
  solenoid2:
    units: A
    range: [215, 275]
    default: 243
    setpoint: LEBT:SOL2:SP
    readback: LEBT:SOL2:RB
    tune: {limits: [215, 275], max_step: 15, ramp_rate: 8}
  steerer_x1:
    units: A
    range: [-15, 15]
    default: 0
    setpoint: LEBT:STX1:SP
    readback: LEBT:STX1:RB
    tune: {limits: [-15, 15], max_step: 8, ramp_rate: 4}
  steerer_y1:
    units: A
    range: [-15, 15]
    default: 0
    setpoint: LEBT:STY1:SP
    readback: LEBT:STY1:RB
    tune: {limits: [-15, 15], max_step: 8, ramp_rate: 4}
  steerer_x2:
    units: A
    range: [-15, 15]
    default: 0
    setpoint: LEBT:STX2:SP
    readback: LEBT:STX2:RB
    tune: {limits: [-15, 15], max_step: 8, ramp_rate: 4}
  steerer_y2:
    units: A
    range: [-15, 15]
    default: 0
    setpoint: LEBT:STY2:SP
    readback: LEBT:STY2:RB
    tune: {limits: [-15, 15], max_step: 8, ramp_rate: 4}
  rf_amplitude:
    description: voltage between vanes
    units: kV
    range: [19, 25]
    default: 22
    setpoint: RFQ:AMPLITUDE:SP
    readback: RFQ:AMPLITUDE:RB
    tune: {limits: [19, 24], max_step: 1.5, ramp_rate: 0.75}
  # The source parameters are read-only.
  source_voltage: {units: kV, range: [14.7, 15.3], default: 15, readback: "SOURCE:VOLTAGE:RB"}
  source_current: {units: mA, range: [5, 9], default: 7, readback: "SOURCE:CURRENT:RB"}

outputs:
  transmission: {units: "%", measured: "RFQ:TRANSMISSION"}
  energy: {units: MeV, measured: "RFQ:ENERGY"}
  # These outputs have no diagnostics.
  emit_long: {units: MeV*deg}
  emit_x: {units: cm*mrad}
  emit_y: {units: cm*mrad}

objectives: {transmission: maximize}

safety:
  operators: [{host: 127.0.0.1}]
  permits: {"RFQ:PERMIT": 1}
  runs: {max_moves: 30, reach: 4}
