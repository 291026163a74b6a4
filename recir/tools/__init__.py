"""Tools on top of the API: benchmarks, the tuner and conformance."""
