"""An optimizer or an expression as a graph of nodes, which every back end renders as a kernel."""
