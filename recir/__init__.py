"""A JIT compiler for the `recurrence` op of the keramos model IR."""
