"""Describing models: the inspect command, the HTML report and model cards."""
