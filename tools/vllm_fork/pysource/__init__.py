"""Questions about Python source, which the rebase and the gate both ask."""
