"""One module for each file format, selected through ``registry``."""
