"""What the registry does, for the web app, the command line and the workers alike."""
