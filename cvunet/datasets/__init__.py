"""Cases on disk: discovery, pairing, subjects, splits, caches and output manifests."""
