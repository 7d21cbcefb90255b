"""From a pin to a commit, and from that commit to `upstream/`."""
