"""A report as text, HTML, Markdown and graphs. Nothing here imports torch."""
