"""The jobs that join the other packages."""
