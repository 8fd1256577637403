"""Dense matrix products, in every weight format."""
