"""The columns' own distributions, evaluated exactly in both tails."""
