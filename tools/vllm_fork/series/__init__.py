"""From a series to commits on the pin, and back."""
