"""Presentation of results: the HTML report, model cards, and the formatting that they share with the CLI."""
