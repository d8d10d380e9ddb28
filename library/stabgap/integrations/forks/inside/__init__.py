"""The folder that is put on a measured command's PYTHONPATH."""
