"""Specs: parsing, overrides, sweep expansion and the fields themselves."""
