"""Running a user's NumPyro model, and finding out what its sites and arguments are."""
