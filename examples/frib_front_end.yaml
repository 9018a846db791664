# An ion front end with FRIB's tuning parameters: a readback timeout of 30 s, a settling time of 0.25 s, and
# a ratio of two currents that are averaged over 2 s. The PV names are fictitious but follow FRIB's convention.
# The optics are those of the built-in `lebt`, so the example runs unmodified:
#   beamtwin demo examples/frib_front_end.yaml
name: front-end
prefix: "TWIN:"
model: lebt
state: front-end-state
tracker: lebt

# Every setpoint is approached from below, as for an iron magnet with hysteresis.
inputs:
  q1:
    units: kV
    range: [0, 8]
    default: 7.0
    setpoint: FE_LEBT:PSQ_D0710:V_CSET
    readback: FE_LEBT:PSQ_D0710:V_RD
    tune:
      <<: &supply {max_step: 2, ramp_rate: 2, timeout: 30, approach: below, overshoot: 0.2}
      limits: [0, 8]
  q2:
    units: kV
    range: [-8, 0]
    default: -7.3
    setpoint: FE_LEBT:PSQ_D0720:V_CSET
    readback: FE_LEBT:PSQ_D0720:V_RD
    tune:
      <<: *supply
      limits: [-8, 0]
  q3:
    units: kV
    range: [0, 8]
    default: 6.4
    setpoint: FE_LEBT:PSQ_D0730:V_CSET
    readback: FE_LEBT:PSQ_D0730:V_RD
    tune:
      <<: *supply
      limits: [0, 8]
  q4:
    units: kV
    range: [-8, 0]
    default: -5.7
    setpoint: FE_LEBT:PSQ_D0740:V_CSET
    readback: FE_LEBT:PSQ_D0740:V_RD
    tune:
      <<: *supply
      limits: [-8, 0]
  q5:
    units: kV
    range: [0, 8]
    default: 6.1
    setpoint: FE_LEBT:PSQ_D0750:V_CSET
    readback: FE_LEBT:PSQ_D0750:V_RD
    tune:
      <<: *supply
      limits: [0, 8]
  q6:
    units: kV
    range: [-8, 0]
    default: -6.6
    setpoint: FE_LEBT:PSQ_D0760:V_CSET
    readback: FE_LEBT:PSQ_D0760:V_RD
    tune:
      <<: *supply
      limits: [-8, 0]
  buncher:
    units: kV
    range: [0, 8]
    default: 5.27467
    readback: FE_LEBT:MHB_D0650:A_RD
    valid_when: {max_age: 5}
  alpha_x: {range: [0, 2], default: 1}
  alpha_y: {range: [0, 2], default: 1}
  beta_x: {units: m, range: [0.5, 1.5], default: 1}
  beta_y: {units: m, range: [0.5, 1.5], default: 1}
  emit_x: {units: mm*mrad, range: [0.1, 0.3], default: 0.2}
  emit_y: {units: mm*mrad, range: [0.1, 0.3], default: 0.2}

outputs:
  transmission:
    units: "%"
    measured: {pv: "FE_LEBT:FC_D0800:AVG_RD", divide_by: "FE_LEBT:BCM_D0600:AVG_RD", scale: 100, window: 2}
    valid_when:
      "FE_LEBT:FC_D0800:IN_RSTS": 1  # the Faraday cup is inserted
      "FE_LEBT:BCM_D0600:AVG_RD": {min: 0.5}  # beam is present
  transmission_q2: {units: "%", measured: "FE_LEBT:Q2:TRANS_RD"}

objectives: {transmission: maximize}
constraints: {transmission_q2: {min: 80}}

safety:
  operators: [{host: 127.0.0.1}]
  permits:
    "FE_MPS:BEAM_PERMIT": {equals: 1, max_age: 2}
    "FE_LEBT:DOOR_RSTS": 0  # an interlock that reads 1 when open
  settle: 0.25
