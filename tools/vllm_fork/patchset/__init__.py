"""What a fork stores in `patchset/`: the pins, each series and the overlay."""
