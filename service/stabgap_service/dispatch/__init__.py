"""The dispatcher: a supervised child process that moves jobs between SQL and Ray."""
