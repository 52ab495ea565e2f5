"""What comes before a fit: tables, ranks and a learned tree."""
