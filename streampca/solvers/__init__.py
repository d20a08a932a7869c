"""The four solvers. Each says what it would cost, and turns passes into a `Spectrum`."""
