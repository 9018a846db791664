# The low-energy line of ATLAS at Argonne, predicted from six images of its entrance beam.
# See docs/explanations/lebt-phase-space.md. The PV names, the images' extents and the beam's ranges are specific to beamtwin.
name: lebt-phase-space
prefix: "TWIN:"
model: lebt-phase-space
tracker: lebt-phase-space
features: lebt-optics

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
  entrance_x_xp:
    shape: [33, 33]
    axes:
      - &in_x {name: x, units: mm, range: [-20, 20]}
      - &in_xp {name: xp, units: mrad, range: [-35, 35]}
    readback: "LEBT:IMAGE:X_XP"
  entrance_y_yp:
    shape: [33, 33]
    axes:
      - &in_y {name: y, units: mm, range: [-20, 20]}
      - &in_yp {name: yp, units: mrad, range: [-35, 35]}
    readback: "LEBT:IMAGE:Y_YP"
  entrance_x_y: {shape: [33, 33], axes: [*in_x, *in_y], readback: "LEBT:IMAGE:X_Y"}
  entrance_xp_yp: {shape: [33, 33], axes: [*in_xp, *in_yp], readback: "LEBT:IMAGE:XP_YP"}
  entrance_x_yp: {shape: [33, 33], axes: [*in_x, *in_yp], readback: "LEBT:IMAGE:X_YP"}
  entrance_xp_y: {shape: [33, 33], axes: [*in_xp, *in_y], readback: "LEBT:IMAGE:XP_Y"}

# These vary in generated data, but are not model inputs: the model receives only the resulting images.
unseen:
  distribution: [0, 3]  # rounded down: waterbag, Gaussian, KV
  alpha_x: [0, 2]
  alpha_y: [0, 2]
  beta_x: [0.5, 1.5]  # m
  beta_y: [0.5, 1.5]
  emit_x: [0.1, 0.3]  # mm*mrad, normalised rms
  emit_y: [0.1, 0.3]
  centroid_x: [-2, 2]  # mm
  centroid_y: [-2, 2]
  centroid_xp: [-2, 2]  # mrad
  centroid_yp: [-2, 2]

outputs:
  transmission: {units: "%", measured: "LEBT:TRANSMISSION", position: 6.18}
  transmission_q2: {units: "%", measured: "LEBT:Q2:TRANSMISSION", position: 1.48}
  transmission_q4: {units: "%", measured: "LEBT:Q4:TRANSMISSION", position: 2.72}
  transmission_q6: {units: "%", measured: "LEBT:Q6:TRANSMISSION", position: 4.24}
  # Pixel values are particle counts per 10,000 entering particles.
  q2_x_xp:
    shape: [33, 33]
    axes:
      - &x {name: x, units: mm, range: [-30, 30]}
      - &xp {name: xp, units: mrad, range: [-70, 70]}
    units: counts
  q2_y_yp:
    shape: [33, 33]
    axes:
      - &y {name: y, units: mm, range: [-30, 30]}
      - &yp {name: yp, units: mrad, range: [-70, 70]}
    units: counts
  q2_x_y: {shape: [33, 33], axes: [*x, *y], units: counts}
  q2_xp_yp: {shape: [33, 33], axes: [*xp, *yp], units: counts}
  q2_x_yp: {shape: [33, 33], axes: [*x, *yp], units: counts}
  q2_xp_y: {shape: [33, 33], axes: [*xp, *y], units: counts}
  q4_x_xp: {shape: [33, 33], axes: [*x, *xp], units: counts}
  q4_y_yp: {shape: [33, 33], axes: [*y, *yp], units: counts}
  q4_x_y: {shape: [33, 33], axes: [*x, *y], units: counts}
  q4_xp_yp: {shape: [33, 33], axes: [*xp, *yp], units: counts}
  q4_x_yp: {shape: [33, 33], axes: [*x, *yp], units: counts}
  q4_xp_y: {shape: [33, 33], axes: [*xp, *y], units: counts}
  q6_x_xp: {shape: [33, 33], axes: [*x, *xp], units: counts}
  q6_y_yp: {shape: [33, 33], axes: [*y, *yp], units: counts}
  q6_x_y: {shape: [33, 33], axes: [*x, *y], units: counts}
  q6_xp_yp: {shape: [33, 33], axes: [*xp, *yp], units: counts}
  q6_x_yp: {shape: [33, 33], axes: [*x, *yp], units: counts}
  q6_xp_y: {shape: [33, 33], axes: [*xp, *y], units: counts}
  end_x_xp:
    shape: [33, 33]
    axes:
      - &end_x {name: x, units: mm, range: [-30, 30]}
      - &end_xp {name: xp, units: mrad, range: [-40, 40]}
    units: counts
  end_y_yp:
    shape: [33, 33]
    axes:
      - &end_y {name: y, units: mm, range: [-20, 20]}
      - &end_yp {name: yp, units: mrad, range: [-100, 100]}
    units: counts
  end_x_y: {shape: [33, 33], axes: [*end_x, *end_y], units: counts}
  end_xp_yp: {shape: [33, 33], axes: [*end_xp, *end_yp], units: counts}
  end_x_yp: {shape: [33, 33], axes: [*end_x, *end_yp], units: counts}
  end_xp_y: {shape: [33, 33], axes: [*end_xp, *end_y], units: counts}

objectives: {transmission: maximize}

safety:
  operators: [{host: 127.0.0.1}]
  permits: {"LEBT:PERMIT": 1}
