"""The stability-plasticity paper's instruments, applied to the networks that a run left."""
