"""What keeps the book honest: its claims, published numbers and stored studies."""
