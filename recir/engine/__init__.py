"""The backends behind the API. They take arguments that are already checked."""
