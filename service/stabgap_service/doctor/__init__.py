"""What on this machine would stop or slow a run. It leaves nothing behind."""
