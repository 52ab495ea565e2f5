"""Reading the draws, and the joint distribution at each draw, from any kind of fit."""
