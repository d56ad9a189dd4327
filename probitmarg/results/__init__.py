"""The models that users build, and the results that they get."""
