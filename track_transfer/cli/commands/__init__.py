"""One module per command group. Each command calls the public function of its name and prints the result."""
