"""The results store, and the forms in which people, spreadsheets and servers read it."""
