"""Tables, in files and in memory. `columns` says which columns are features and which are ids."""
