"""The learners of other papers, against which this paper's are compared."""
