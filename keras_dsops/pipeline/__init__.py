"""Plan, read, parse, decode and assemble."""
