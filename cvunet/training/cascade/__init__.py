"""Training of the aneurysm cascade: its candidates, its two stages and its cutoff."""
