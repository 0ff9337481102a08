"""Describe models to people: the `inspect` command, the HTML report and model cards."""
