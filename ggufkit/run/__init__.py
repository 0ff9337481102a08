"""Running a model and measuring its reads: the commands exec, pin and bench."""
