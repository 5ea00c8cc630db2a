"""The fx side of the search: gets a graph, cuts subgraphs out of it, and has a backend run them."""
