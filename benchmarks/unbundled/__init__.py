"""Twenty nodes that are not among the bundled cells, each beside C written for it."""
