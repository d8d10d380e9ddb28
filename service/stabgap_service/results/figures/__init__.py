"""Figures. One chart definition serves the dashboard, SVG, PNG and PDF."""
