"""What steering costs in time and memory, and the baselines that it is measured against."""
