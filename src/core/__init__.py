"""The backend-neutral core. It uses the array API and imports no array library."""
