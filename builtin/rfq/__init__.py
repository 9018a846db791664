"""Radio-frequency quadrupoles (RFQs): registration of their trackers, features, network, recipes and reader."""

from beamtwin.config.registry import (
    FEATURE_SETS,
    FEATURES,
    JSON_READERS,
    TRACKERS,
    FeaturesEntry,
    ReaderEntry,
    RecipeEntry,
    TrackerEntry,
    register_model_kind,
)

RFQ_CELLS = "rfq-cells/1"
RFQ_PARITY = "rfq-parity/1"
SAMPLES_LAYOUT = '{"samples": {"0": {"dvar": {…}, "obj": {…}}}}'

TRACKERS.register("rfq", TrackerEntry(f"{__name__}.physics.front_end_tracker:TRACKER"))
TRACKERS.register("rfq-design", TrackerEntry(f"{__name__}.physics.design_tracker:TRACKER"))
TRACKERS.register(
    "parmteqm",
    TrackerEntry(
        f"{__name__}.physics.parmteqm_tracker:create_tracker",
        required_file="[a PARMTEQM output file](../explanations/rfq-physics.md#your-own-rfq)",
    ),
)

FEATURE_SETS.register(RFQ_CELLS, f"{__name__}.feature_sets:CellFeatures")
FEATURE_SETS.register(RFQ_PARITY, f"{__name__}.feature_sets:ParityFeature")
FEATURES.register(
    "rfq-cells",
    FeaturesEntry(
        "[an RFQ's cells](../explanations/rfq-design.md#the-built-in-model), from its design variables as inputs",
        feature_set=RFQ_CELLS,
        auxiliary_columns=(("cells", "#Cells"),),
    ),
)

_PAPER_RECIPE = RecipeEntry(f"{__name__}.paper_recipes:train_paper_model", builds_model=True, supports_epochs=True)
register_model_kind(
    "sigmoid-stack/1", f"{__name__}.sigmoid_network:SigmoidNetwork", rfqnet1=_PAPER_RECIPE, rfqnet2=_PAPER_RECIPE
)

JSON_READERS.register("samples", ReaderEntry(f"{__name__}.dataset_reader:read_rfq_samples", SAMPLES_LAYOUT))
