"""Options become a plan of output files, which one streaming writer carries out."""
