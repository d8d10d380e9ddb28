"""What a method is made of (`base`, `task`, `memory`, `losses`), and a file for each built-in."""
