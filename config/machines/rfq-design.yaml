# The design space of Villarreal et al., arXiv:2210.11451: its Table 1, with its Table 6 as the defaults.
# See docs/explanations/rfq-design.md.
name: rfq-design
prefix: "TWIN:"
model: rfq-design
tracker: rfq-design
features: rfq-cells

inputs:
  Bmax: {description: focusing strength, range: [8.5, 12], default: 9.1289}
  mX1: {description: end of linear shaper, units: cm, range: [5, 140], default: 46.1325}
  mX2: {description: end of exp. shaper, units: cm, range: [15, 160], at_least: mX1 + 10, default: 92.649}
  mY1: {description: modulation at mX1, range: [1.005, 1.7], default: 1.043}
  mY2: {description: modulation at mX2, range: [1.055, 1.85], at_least: mY1 + 0.05, default: 1.4656}
  mtau1: {units: cm, range: [1, 500], default: 425.9281}
  mtau2: {units: cm, range: [1, 500], default: 160.8364}
  PhiY1: {description: phase at mX1, units: deg, range: [-89.95, -30], default: -82.9247}
  PhiY2: {description: phase at mX2, units: deg, range: [-87.45, -25], at_least: PhiY1 + 2.5, default: -68.7336}
  Phitau1: {units: cm, range: [1, 500], default: 199.8206}
  Phitau2: {units: cm, range: [1, 500], default: 176.4324}
  mY3ref: {description: modulation at 180 cm, range: [1.105, 2], at_least: mY2 + 0.05, default: 1.6405}
  PhiY3ref: {description: phase at 180 cm, units: deg, range: [-84.95, -20], at_least: PhiY2 + 2.5, default: -56.4804}
  Eref: {description: design energy, units: MeV, range: [0.055, 0.075], default: 0.0723}

# The columns are those of the authors' data set.
outputs:
  transmission: {units: "%", importance: 6}
  energy: {units: MeV, importance: 0.1}   # energy and length follow directly from the cells
  length: {units: cm, importance: 0.1}
  emit_long: {units: MeV*deg, column: E_Long}
  emit_x: {units: cm*mrad, column: E_X}
  emit_y: {units: cm*mrad, column: E_Y}
focus: {transmission: {min: 55}}

objectives:
  transmission: maximize
  energy: {target: 0.07}
  length: minimize
  emit_long: minimize
  emit_x: minimize
  emit_y: minimize
constraints: {transmission: {min: 60}}
selection:
  transmission: {min: 95}
  emit_long: {max: 0.04}
  emit_x: {max: 0.04}
  emit_y: {max: 0.04}
