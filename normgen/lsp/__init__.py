"""The language server. It needs pygls."""
