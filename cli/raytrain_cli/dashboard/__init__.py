"""`raytrain watch`, in Textual."""
