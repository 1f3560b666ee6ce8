"""Settings, workspaces and commands: the only code that knows DVC or Hydra."""
