"""HTML reports, figures and manuscript tables."""
