"""Renders report.html, a self-contained page that plays the cine and shows its measures."""
