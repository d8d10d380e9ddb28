"""From a data set on disk to the tasks of a run, and their batches on the device."""
