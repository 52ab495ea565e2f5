"""What is known of each cell of the data: its masks, its bounds and any point mass."""
