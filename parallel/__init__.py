"""Who holds what, and the collectives between them."""
