"""What the user asks for: options, the recipe that they come to, and functions of their own."""
