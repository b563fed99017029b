"""Files: FCIDUMP, string lists, measured samples and saved states."""
