"""Matrix products: one tiled `Contraction`, which is general enough to serve convolutions too."""
