"""From a posted document to resolved runs, through the catalog of what is installed."""
