"""Find what is wrong with a merged series that was not wrong before. `runner` has the list."""
