"""What a model's fit gives: maximum likelihood, ArviZ data, joints at each draw, and sharding."""
