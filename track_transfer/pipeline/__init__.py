"""The public functions, one for each command, and the stages that they run."""
