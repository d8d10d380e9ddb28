"""Results: one model of measures and values, and the reports and figures that show it."""
