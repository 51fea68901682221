"""What each command does. Results go to stdout. A module is imported only when its command is given."""
