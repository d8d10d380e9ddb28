"""A run's history: its events, the state that they lead to, and the folder that can hold them."""
