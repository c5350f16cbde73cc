"""Tracking of a cine: its motion, the propagated labels, and their volumes and strain."""
