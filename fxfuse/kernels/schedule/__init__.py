"""The ways to run a Program: its stages, its tilings, and what each needs of a CTA."""
