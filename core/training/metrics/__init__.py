"""`self.log`: from the values that methods and callbacks log to points."""
