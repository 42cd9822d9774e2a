"""Factor graphs, their parameters, and the flat layout that every vector follows."""
