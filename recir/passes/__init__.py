"""From a checked node to loop nests. One decision a file; `pipeline` puts them in order."""
