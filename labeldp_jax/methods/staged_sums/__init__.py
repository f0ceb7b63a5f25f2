"""`staged-sums`: noisy sums of numbers in small cells, in stages."""
