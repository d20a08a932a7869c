"""Arithmetic on blocks. This is the only layer that asks whether a block is dense or sparse."""
