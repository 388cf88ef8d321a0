"""DiffusionPillars, which finds and renders scenes, and its prior over scenes."""
