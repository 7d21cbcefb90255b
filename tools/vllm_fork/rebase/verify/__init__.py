"""Find what is wrong with a carried patch that was not wrong before, whoever merged it."""
