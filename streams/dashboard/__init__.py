"""The dashboard's views, chart buffers, static files and HTML report."""
