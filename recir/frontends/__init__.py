"""The front ends, which turn what users have into the IR."""
