"""Every use of a private part of Keras. A test in `tests/internals/` fails when one moves."""
