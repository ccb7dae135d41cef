"""What the default control algorithms add to the pseudocode. docs/control.md gives the reasons."""
