"""What the commands do, from the files that they are given to those that they write."""
