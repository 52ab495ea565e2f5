"""The likelihood of rows whose cells are bounded on both sides, such as intervals and counts."""
