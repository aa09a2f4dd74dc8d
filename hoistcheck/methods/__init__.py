"""The ways in which a consumer gets at an inline weight. Each has a file or a folder."""
