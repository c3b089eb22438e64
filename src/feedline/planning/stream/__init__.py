"""Plans the steps of data that is read as it comes."""
