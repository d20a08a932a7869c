"""Summaries of rows. Each is a task's result, a stream's state, a checkpoint and a unit of `merge`."""
