"""What actors run for each kind of sampler. Actors import these modules, so none imports torch."""
