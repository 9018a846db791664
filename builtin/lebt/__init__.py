"""The ATLAS low-energy beam transport (LEBT) line: registration of its trackers, networks and recipe."""

from beamtwin.config.registry import FEATURES, TRACKERS, FeaturesEntry, RecipeEntry, TrackerEntry, register_model_kind

TRACKERS.register("lebt", TrackerEntry(f"{__name__}.physics.line_tracker:TRACKER"))
TRACKERS.register("lebt-phase-space", TrackerEntry(f"{__name__}.physics.image_tracker:TRACKER"))

FEATURES.register(
    "lebt-optics",
    FeaturesEntry(
        "[the tracked beam](../explanations/lebt-phase-space.md#the-default-model)",
        fit_target=f"{__name__}.optics_fit:fit_corrected_optics",
    ),
)

register_model_kind("corrected-optics/1", f"{__name__}.corrected_optics:CorrectedOptics")
register_model_kind(
    "station-autoencoders/1",
    f"{__name__}.autoencoders:StationAutoencoders",
    paper=RecipeEntry(
        f"{__name__}.paper_recipe:fit_autoencoders",
        supports_arrays=True,
        supports_epochs=True,
        required_features="lebt-optics",
    ),
)
