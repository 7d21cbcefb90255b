"""Whether a patch that merged still means what it did. No type checker can tell these apart."""
