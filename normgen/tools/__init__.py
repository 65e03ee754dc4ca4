"""What the commands are made of: example calls, compiled packages, verification, timing and tuning."""
