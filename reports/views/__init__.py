"""Text, CSV, HTML and Chrome traces."""
