"""The study's analyses, their figures, and the report."""
