"""Groupwise registration: motion correction of a series, and templates."""
