"""The command line. Modules import the service, torch and Ray only when a command needs them."""
