"""What the commands share when they write files and charts."""
