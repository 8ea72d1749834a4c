"""What the values of some files are like, from one pass in bounded memory."""
