"""`flute.integrations`."""
