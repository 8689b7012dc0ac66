"""What every family of functions stands on. It imports nothing else of the package."""
