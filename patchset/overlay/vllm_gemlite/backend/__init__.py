"""What the gemlite patches call as an engine starts: its configuration, each layer, the warm-up."""
