# Four matching quadrupoles of LCLS, tuned on the 80th percentile of the X-ray pulse energy.
# The names of the quadrupoles, the gas detector, the loss monitor and the beam rate are those in SLAC's
# Badger archives (SLAC-ML/agentic-runs). The other settings are examples: review each before use.
#   beamtwin train examples/lcls_quadrupoles.yaml --data runs.csv --out examples/lcls-model
name: lcls-quadrupoles
prefix: "TWIN:"
model: lcls-model
state: lcls-state

# The magnet IOC ramps each quadrupole after a single put. Tuning stays within 2.4 kG of the initial value.
inputs:
  q620:
    units: kG
    range: [-39, -28]
    setpoint: QUAD:LTUH:620:BCTRL
    readback: QUAD:LTUH:620:BACT
    tolerance: 0.05
    tune: {<<: &trim {ramp: device, timeout: 10, max_step: 1, window: 2.4}, limits: [-39, -28]}
  q640:
    units: kG
    range: [33, 45]
    setpoint: QUAD:LTUH:640:BCTRL
    readback: QUAD:LTUH:640:BACT
    tolerance: 0.05
    tune: {<<: *trim, limits: [33, 45]}
  q660:
    units: kG
    range: [-61, -48]
    setpoint: QUAD:LTUH:660:BCTRL
    readback: QUAD:LTUH:660:BACT
    tolerance: 0.05
    tune: {<<: *trim, limits: [-61, -48]}
  q680:
    units: kG
    range: [37, 46]
    setpoint: QUAD:LTUH:680:BCTRL
    readback: QUAD:LTUH:680:BACT
    tolerance: 0.05
    tune: {<<: *trim, limits: [37, 46]}

outputs:
  pulse_energy:
    units: mJ
    column: pulse_intensity_p80
    measured: {pv: "GDET:FEE1:361:ENRCHSTCUHBR", reduce: p80, last: 120}  # the newest shots of a buffer
    valid_when:
      "EVNT:SYS0:1:LCLSBEAMRATE": {min: 1}
      "GDET:FEE1:361:ENRCHSTCUHBR": {max_age: 5}
  undulator_loss:
    model: false  # measured only, to guard ramps
    measured: {pv: "CBLM:UNDH:1375:I1_LOSSHSTBR", reduce: mean, last: 30, scale: -1}  # the raw signal is negative

objectives: {pulse_energy: maximize}
constraints: {undulator_loss: {max: 30}}

safety:
  operators: [{host: 127.0.0.1}]
  permits: {"EVNT:SYS0:1:LCLSBEAMRATE": {min: 1}}
  settle: 2
  on_violation: back
