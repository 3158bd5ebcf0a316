"""Reading transition tables: from text to cells, from cells to numbers and ids, and from those to an MDP."""
