"""Passes that decide how a state is held from one token to the next."""
