"""Plans, reports and differences for the terminal, Markdown, CSV, HTML and Graphviz."""
