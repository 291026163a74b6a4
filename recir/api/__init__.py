"""The public classes. They check their arguments and leave the work to an engine."""
