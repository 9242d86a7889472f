"""`estimate`, and the models and checks that it chooses for a table."""
