"""One replica's step loop: scheduler in, workers out."""
