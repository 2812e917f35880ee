"""`plywise report`: an HTML comparison of runs, with CSV tables and publication figures."""
