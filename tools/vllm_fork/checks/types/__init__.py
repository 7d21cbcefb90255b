"""Find what merges and is broken, by comparing what ty says before and after."""
