"""One module for each route: the fields of its request, and the form of its response."""
