"""Tables and plots of plain frames. Nothing here knows about models."""
