"""Run a 16-bit model a block at a time, to learn what matters in it and what was lost."""
