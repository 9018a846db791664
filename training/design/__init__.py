"""Design studies: Pareto search on a model, confirmed by a tracker."""
