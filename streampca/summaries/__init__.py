"""Summaries of rows. Each serves as a task's result, a stream's state and a checkpoint."""
