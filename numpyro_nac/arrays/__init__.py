"""Read the containers in which data arrive: masked arrays, categorical columns and tables."""
