"""A config and an IOC database for the LCLS injector, whose data is slaclab/lcls-cu-inj-surrogate's Impact-T table."""

TRANSVERSE_OUTPUTS = ("size_x", "size_y", "emit_x", "emit_y")
KNOB_COLUMN_SCALES = {  # column value = scale * PV value
    "SOLN:IN20:121:BDES": 0.51427242,
    "QUAD:IN20:121:BDES": -0.476190476,
    "QUAD:IN20:122:BDES": -0.476190476,
    "ACCL:IN20:300:L0A_PDES": 1,
}

CONFIG = """
name: injector
inputs:
  spot_size: {range: [0.2, 0.5], column: "distgen:r_dist:sigma_xy:value", readback: LASER:SPOT}
  pulse_length: {range: [3, 12], column: "distgen:t_dist:length:value", default: 6.6}
  solenoid:
    units: kG*m
    range: [0.29, 0.58]
    column: {name: "SOL1:solenoid_field_scale", scale: 1.94449}
    setpoint: SOLN:IN20:121:BDES
    readback: SOLN:IN20:121:BACT
    tolerance: 0.001
    tune: {limits: [0.35, 0.5], max_step: 0.02, ramp_rate: 0.02}
  normal_quad:
    units: kG
    range: [-0.021, 0.021]
    column: {name: "CQ01:b1_gradient", scale: -2.1}
    setpoint: QUAD:IN20:121:BDES
    tune: {limits: [-0.02, 0.02], max_step: 0.005, ramp_rate: 0.005}
  skew_quad:
    units: kG
    range: [-0.021, 0.021]
    column: {name: "SQ01:b1_gradient", scale: -2.1}
    setpoint: QUAD:IN20:122:BDES
    tune: {limits: [-0.02, 0.02], max_step: 0.005, ramp_rate: 0.005}
  phase:
    units: deg
    range: [-25, 10]
    column: "L0A_phase:dtheta0_deg"
    setpoint: ACCL:IN20:300:L0A_PDES
    tune: {limits: [-20, 5], max_step: 2, ramp_rate: 2}
outputs:
  size_x: {units: m, column: end_sigma_x}
  size_y: {units: m, column: end_sigma_y}
  size_z: {units: m, column: end_sigma_z}
  emit_x: {units: m, column: end_norm_emit_x}
  emit_y: {units: m, column: end_norm_emit_y}
  energy: {units: eV, column: end_mean_kinetic_energy}
  sigma_gamma: {column: end_sigma_gamma}
  curvature_spread: {units: eV, column: end_higher_order_energy_spread}
  lost: {column: end_n_particle_loss}
objectives: {emit_x: minimize}
constraints: {lost: {max: 1}}
safety:
  operators: [{host: 127.0.0.1}]
  permits: {"MPS:BEAM_OK": 1}
metrics: {port: 0}
"""

DATABASE = """
record(ao, "SOLN:IN20:121:BDES") { field(VAL, 0.42) field(PINI, YES) field(FLNK, "SOLN:IN20:121:BACT") }
record(ai, "SOLN:IN20:121:BACT") { field(INP, "SOLN:IN20:121:BDES") }
record(ao, "QUAD:IN20:121:BDES") { field(VAL, 0.008) field(PINI, YES) }
record(ao, "QUAD:IN20:122:BDES") { field(VAL, -0.008) field(PINI, YES) }
record(ao, "ACCL:IN20:300:L0A_PDES") { field(VAL, -8) field(PINI, YES) }
record(ai, "LASER:SPOT") { field(VAL, 0.3) field(PINI, YES) }
record(bo, "MPS:BEAM_OK") { field(VAL, 1) field(PINI, YES) }
"""


def write_train_test_split(reference_directory, output_directory):
    """Write every fifth row of the table to test.csv, and the others to training.csv, in `output_directory`."""
    header, *rows = (reference_directory / "lcls" / "injector_impact.csv").read_text().splitlines(keepends=True)
    (output_directory / "test.csv").write_text(header + "".join(rows[::5]))
    (output_directory / "training.csv").write_text(header + "".join(row for index, row in enumerate(rows) if index % 5))
