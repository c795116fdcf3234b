"""The HTML page that shows each image before and after compression."""
