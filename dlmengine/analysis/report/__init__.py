"""The report: what a run holds, the figures drawn from it, and the page around them."""
